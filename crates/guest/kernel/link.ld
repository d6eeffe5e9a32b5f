ENTRY(linux_entry)

PHDRS {
    image PT_LOAD;
    note PT_NOTE;
}

SECTIONS {
    . = 1M;
    .note.pvh : { KEEP(*(.note.pvh)) } :image :note
    .text : { *(.text .text.*) } :image
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.* .got .got.*) }
    .bss : { *(.bss .bss.*) }
    image_end = ALIGN(4K);

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.*) }
}
