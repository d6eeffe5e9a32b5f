//! The guest's physical addresses, I/O ports and IRQs.

use std::ops::Range;

pub const GDT: u64 = 0x500;
pub const ZERO_PAGE: u64 = 0x7000;
pub const BOOT_STACK_TOP: u64 = 0x9000;
/// The boot page tables, which take six pages: a PML4, a PDPT and four page directories.
pub const PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// The firmware's area, which is reserved as on a PC. A kernel looks for the ACPI RSDP in its upper
/// part.
pub const FIRMWARE: Range<u64> = 0x9_fc00..0x10_0000;
/// The 16 bytes of the VM generation ID, in a page of their own.
pub const GENERATION_ID: u32 = 0xd_f000;
pub const ACPI_TABLES: u64 = 0xe_0000;
/// A kernel looks for the MP floating pointer from here up.
pub const MP_TABLE: u32 = 0xf_0000;
/// Where a PC starts after a reset.
pub const RESET_VECTOR: u64 = 0xf_fff0;

/// There is no RAM here, to leave room for devices below 4 GiB.
pub const DEVICE_HOLE: Range<u64> = 3 << 30..4 << 30;
pub const VIRTIO_ADDRESSES: Range<u32> = 0xd000_0000..0xe000_0000;
pub const IO_APIC: u32 = 0xfec0_0000;
pub const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs for itself on Intel CPUs.
pub const KVM_TSS: usize = 0xfffb_d000;

pub const I8042_DATA_PORT: u16 = 0x60;
pub const I8042_COMMAND_PORT: u16 = 0x64;
pub const CMOS_DATA_PORT: u16 = 0x71;
pub const SERIAL_PORTS: Range<u16> = 0x3f8..0x400;
pub const PVPANIC_PORT: u16 = 0x505;
pub const SLEEP_PORT: u16 = 0x600;
pub const RESET_PORT: u16 = 0x601;
/// The reset control register of a PC's chipset, which `reboot=pci` uses.
pub const CHIPSET_RESET_PORT: u16 = 0xcf9;

/// The sleep type that means "off" in our ACPI tables.
pub const SLEEP_TYPE_OFF: u8 = 5;

pub const KEYBOARD_IRQ: u32 = 1;
pub const GENERATION_IRQ: u32 = 3;
pub const SERIAL_IRQ: u32 = 4;
pub const POWER_BUTTON_IRQ: u32 = 5;
pub const VIRTIO_IRQS: Range<u32> = 6..24;

/// The guest physical ranges for `bytes` of RAM: one below [`DEVICE_HOLE`], and one above it for
/// whatever is left.
pub fn ram_ranges(bytes: u64) -> [Range<u64>; 2] {
    let low = bytes.min(DEVICE_HOLE.start);
    [0..low, DEVICE_HOLE.end..DEVICE_HOLE.end.saturating_add(bytes - low)]
}

/// The address for a pmem image, given the last address that is in use. Linux hot-adds pmem in
/// whole memory sections, which must not overlap those of RAM. So the address is aligned to 1 GiB,
/// which is a multiple of the section size.
pub fn pmem_address(last_used: u64) -> u64 {
    (last_used + 1).max(DEVICE_HOLE.end).next_multiple_of(1 << 30)
}
