# All the code that runs in ring 0. Some KVMs emulate that ring, slowly and without SSE, so it only
# sets up the CPU, takes interrupts and halts. The Rust runs in ring 3, on one identity map that both
# rings share.

.set KERNEL_CODE, 0x08
.set USER_DATA, 0x18 | 3
.set USER_CODE, 0x20 | 3
.set TASK, 0x28
.set USER_FLAGS, 0x3202             # I/O privilege 3, interrupts on
.set TABLE, 0x7                     # present, writable, user
.set HUGE_PAGE, 0xe7                # the same, accessed, dirty, 2 MiB
.set CR4_PAE_AND_SSE, 0x620
.set CR0_PAGING_AND_FPU, 0x80000033
.set HLT, 0xf4
.set PORT_MAP_BYTES, 0x600 / 8

# Tells QEMU where the 32-bit entry is.
.section .note.pvh, "a", @note
.balign 4
    .long 4, 8, 18
    .asciz "Xen"
    .quad pvh_entry

.text
.code32
# PVH: protected mode without paging, and EBX points to the start info.
pvh_entry:
    movl $CR4_PAE_AND_SSE, %eax
    movl %eax, %cr4
    movl $pml4, %eax
    movl %eax, %cr3
    movl $0xc0000080, %ecx          # EFER
    rdmsr
    orl $0x100, %eax                # long mode
    wrmsr
    movl $CR0_PAGING_AND_FPU, %eax
    movl %eax, %cr0
    lgdt gdt_pointer
    movl %ebx, %esi
    movl $1, %edi
    ljmp $KERNEL_CODE, $set_up

.code64
# The Linux boot protocol: long mode, and RSI points to the zero page.
.global linux_entry
linux_entry:
    xorl %edi, %edi
set_up:
    movl $ring0_stack, %esp
    movl $pml4, %eax
    movq %rax, %cr3
    movl $CR4_PAE_AND_SSE, %eax
    movq %rax, %cr4
    movl $CR0_PAGING_AND_FPU, %eax
    movq %rax, %cr0
    movl $task, %eax                # the image lies below 16 MiB, so the base has 24 bits
    orl %eax, gdt + TASK + 2
    lgdt gdt_pointer
    lidt idt_pointer
    movl $TASK, %eax
    ltr %ax
    movb $0xff, %al                 # mask both 8259 PICs
    outb %al, $0x21
    outb %al, $0xa1
    movl ${start}, %eax

# Calls RAX in ring 3 on a fresh stack, with EDI and ESI as they are.
enter_ring3:
    pushq $USER_DATA
    pushq $ring3_stack - 8
    pushq $USER_FLAGS
    pushq $USER_CODE
    pushq %rax
    iretq

# HLT raises #GP in ring 3, so this handler executes it in ring 0. It skips the halt if an interrupt
# has arrived since the last one, so that no wakeup is lost.
.global on_protection_fault
on_protection_fault:
    pushq %rax
    movq 16(%rsp), %rax
    cmpb $HLT, (%rax)
    popq %rax
    jne on_exception
    addq $8, %rsp
    incq (%rsp)
    cmpb $0, woken
    jne 1f
    sti
halt:
    hlt
    cli
1:  movb $0, woken
    iretq

# The top two words of the stack are the error code and RIP, or RIP and CS if the exception has no
# error code.
.global on_exception
on_exception:
    popq %rdi
    popq %rsi
    movl ${exception}, %eax
    jmp enter_ring3

.global on_device, on_timer, on_spurious
on_device:
    movb $1, {interrupted}
on_timer:
    movb $1, woken
    # A real CPU takes no interrupt between STI and HLT, but KVM on an emulated one can deliver one
    # there. The halt would then wait for a wakeup that has already come, so it is skipped.
    cmpq $halt, (%rsp)
    jne 1f
    incq (%rsp)
1:  pushq %rax
    movl $0xfee000b0, %eax          # end of interrupt
    movl $0, (%rax)
    popq %rax
on_spurious:
    iretq

.data
.balign 4096
.global pml4
pml4:
    .quad pdpt + TABLE
    .fill 511, 8, 0
pdpt:
    .quad directories + TABLE, directories + 0x1000 + TABLE
    .quad directories + 0x2000 + TABLE, directories + 0x3000 + TABLE
    .fill 508, 8, 0
directories:
.set address, 0
.rept 2048
    .quad address + HUGE_PAGE
    .set address, address + 0x200000
.endr

gdt:
    .quad 0
    .quad 0x00af9b000000ffff, 0x00cf93000000ffff
    .quad 0x00cff3000000ffff, 0x00affb000000ffff
    .quad 0x0000890000000000 + 104 + PORT_MAP_BYTES, 0
gdt_pointer:
    .word gdt_pointer - gdt - 1
    .quad gdt
idt_pointer:
    .word 4095
    .quad idt

.balign 256
task:
    .long 0
    .quad ring0_stack
    .fill 90, 1, 0
    .word 104
    .fill PORT_MAP_BYTES, 1, 0      # every port that we use is allowed
    .byte 0xff

.bss
.balign 4096
.global idt
idt:
    .skip 4096
    .skip 4096
ring0_stack:
    .skip 256 * 1024
ring3_stack:
woken:
    .skip 1
