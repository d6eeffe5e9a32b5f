//! The MP table (Intel MultiProcessor Specification 1.4). A kernel that does not use ACPI finds its
//! CPUs and its I/O APIC here.

use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::layout;

const REVISION: u8 = 4;
const POINTER_BYTES: u32 = 16;
const HEADER_BYTES: usize = 44;

// Entry types.
const PROCESSOR: u8 = 0;
const BUS: u8 = 1;
const IO_APIC: u8 = 2;
const IO_INTERRUPT: u8 = 3;
const LOCAL_INTERRUPT: u8 = 4;

// Interrupt types.
const VECTORED: u8 = 0;
const NMI: u8 = 1;
const EXTINT: u8 = 3;

const ENABLED: u8 = 1;
const BOOT_PROCESSOR: u8 = 2;
const ISA_BUS: u8 = 0;
const IO_APIC_ID: u8 = 0;
const IO_APIC_PINS: u8 = 24;
const ALL_LOCAL_APICS: u8 = 0xff;
/// The versions that KVM's APICs report.
const LOCAL_APIC_VERSION: u8 = 0x14;
const IO_APIC_VERSION: u8 = 0x11;

pub fn write(memory: &GuestMemoryMmap, cpus: u8) -> anyhow::Result<()> {
    let tables = [floating_pointer(), configuration_table(cpus)?].concat();
    Ok(memory.write_slice(&tables, GuestAddress(layout::MP_TABLE.into()))?)
}

fn floating_pointer() -> Vec<u8> {
    let table = (layout::MP_TABLE + POINTER_BYTES).to_le_bytes();
    // The pointer's length field is in units of 16 bytes. Feature bytes of zero select virtual wire
    // mode.
    with_checksum([&b"_MP_"[..], &table, &[1, REVISION, 0], &[0; 5]].concat(), 10)
}

fn configuration_table(cpus: u8) -> anyhow::Result<Vec<u8>> {
    let entries = entries(cpus);
    let body = entries.concat();
    let parts: [&[u8]; 10] = [
        b"PCMP",
        &u16::try_from(HEADER_BYTES + body.len())?.to_le_bytes(),
        &[REVISION, 0],
        b"EBB     ",
        b"EBB VM      ",
        // There is no OEM table.
        &[0; 6],
        &u16::try_from(entries.len())?.to_le_bytes(),
        &layout::LOCAL_APIC.to_le_bytes(),
        // There is no extended table.
        &[0; 4],
        &body,
    ];
    Ok(with_checksum(parts.concat(), 7))
}

/// The entries of the configuration table, sorted by type as the specification requires.
fn entries(cpus: u8) -> Vec<Vec<u8>> {
    let processors = (0..cpus).map(|id| {
        let flags = if id == 0 { ENABLED | BOOT_PROCESSOR } else { ENABLED };
        // The kernel takes the CPU's signature and features from CPUID instead.
        [&[PROCESSOR, id, LOCAL_APIC_VERSION, flags][..], &[0; 16]].concat()
    });
    let bus = [&[BUS, ISA_BUS][..], b"ISA   "].concat();
    let io_apic =
        [[IO_APIC, IO_APIC_ID, IO_APIC_VERSION, ENABLED], layout::IO_APIC.to_le_bytes()].concat();
    // KVM wires each IRQ to the pin of the same number. Flags of zero mean edge-triggered on ISA.
    let irqs = (0..IO_APIC_PINS)
        .map(|irq| vec![IO_INTERRUPT, VECTORED, 0, 0, ISA_BUS, irq, IO_APIC_ID, irq]);
    let local = [(EXTINT, 0, 0), (NMI, ALL_LOCAL_APICS, 1)]
        .map(|(kind, apic, pin)| vec![LOCAL_INTERRUPT, kind, 0, 0, ISA_BUS, 0, apic, pin]);
    processors.chain([bus, io_apic]).chain(irqs).chain(local).collect()
}

/// Sets the checksum byte at `offset`, so that all the bytes add up to zero.
fn with_checksum(mut bytes: Vec<u8>, offset: usize) -> Vec<u8> {
    bytes[offset] = bytes.iter().fold(0, |sum, &byte| sum.wrapping_sub(byte));
    bytes
}
