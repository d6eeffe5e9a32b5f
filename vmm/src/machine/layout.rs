//! Where everything is in the guest's address space, and on its ports and interrupt lines.

use std::ops::Range;

use ebb_virtio::MMIO_SIZE;

pub const GDT: u64 = 0x500;
pub const ZERO_PAGE: u64 = 0x7000;
pub const BOOT_STACK_TOP: u64 = 0x9000;
/// Six pages.
pub const PAGE_TABLES: u64 = 0x9000;
pub const COMMAND_LINE: u64 = 0x2_0000;
/// Reserved, as on a PC. A kernel looks for the ACPI root pointer in its upper part.
pub const FIRMWARE: Range<u64> = 0x9_fc00..0x10_0000;
pub const ACPI_TABLES: u64 = 0xe_0000;
/// A kernel looks for the MP floating pointer from here up.
pub const MP_TABLE: u32 = 0xf_0000;
/// Where a PC starts after a reset.
pub const RESET_VECTOR: u64 = 0xf_fff0;

const VIRTIO_START: u32 = 0xd000_0000;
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

pub const KEYBOARD_LINE: u32 = 1;
pub const SERIAL_LINE: u32 = 4;
pub const POWER_BUTTON_LINE: u32 = 5;
const VIRTIO_LINES: Range<u32> = 6..24;

/// The place of one virtio device.
#[derive(Clone, Copy)]
pub struct Slot {
    pub address: u32,
    pub line: u32,
}

/// Every slot, in order.
pub fn slots() -> impl Iterator<Item = Slot> {
    let addresses = (VIRTIO_START..).step_by(MMIO_SIZE as usize);
    addresses.zip(VIRTIO_LINES).map(|(address, line)| Slot { address, line })
}

/// The number of the slot that an address would be in, and its offset there.
pub fn slot_at(address: u64) -> Option<(usize, u64)> {
    let offset = address.checked_sub(VIRTIO_START.into())?;
    Some((usize::try_from(offset / u64::from(MMIO_SIZE)).ok()?, offset % u64::from(MMIO_SIZE)))
}
