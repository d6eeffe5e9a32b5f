//! The ACPI tables of a hardware-reduced machine: its CPUs, its devices and how to turn it off.

use acpi_tables::Aml;
use acpi_tables::aml::{self, EISAName, Interrupt, Memory32Fixed, Name, Package, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{
    EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic,
};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use ebb_virtio::MMIO_SIZE;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::layout;
use crate::allocator::DeviceSlot;

const OEM: [u8; 6] = *b"EBB   ";
const TABLE: [u8; 8] = *b"EBB VM  ";
const REVISION: u32 = 1;
/// The ACPI `Notify` value for a press of the power button, and for a new generation ID.
const NOTIFY_VALUE: u8 = 0x80;
// Bits of the FADT's `IAPC_BOOT_ARCH` field.
const HAS_I8042: u16 = 1 << 1;
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// Writes the RSDP at [`layout::ACPI_TABLES`], the other tables after it, and a new generation ID.
pub fn write(memory: &GuestMemoryMmap, cpus: u8, slots: &[DeviceSlot]) -> anyhow::Result<()> {
    let mut next = layout::ACPI_TABLES + Rsdp::len() as u64;
    let mut place = |table: &dyn Aml| {
        let bytes = encode(table);
        let address = next.next_multiple_of(64);
        next = address + bytes.len() as u64;
        memory.write_slice(&bytes, GuestAddress(address)).map(|()| address)
    };
    write_generation_id(memory)?;
    let dsdt = place(&dsdt(cpus, slots))?;
    let mut xsdt = XSDT::new(OEM, TABLE, REVISION);
    xsdt.add_entry(place(&fadt(dsdt))?);
    xsdt.add_entry(place(&madt(cpus))?);
    let root = Rsdp::new(OEM, place(&xsdt)?);
    Ok(memory.write_slice(&encode(&root), GuestAddress(layout::ACPI_TABLES))?)
}

fn encode(item: &dyn Aml) -> Vec<u8> {
    let mut bytes = Vec::new();
    item.to_aml_bytes(&mut bytes);
    bytes
}

fn fadt(dsdt: u64) -> impl Aml {
    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let flags = [Flags::HwReducedAcpi, Flags::ResetRegSup, Flags::PwrButton, Flags::SlpButton];
    let mut fadt = FADTBuilder::new(OEM, TABLE, REVISION).dsdt_64(dsdt);
    for flag in flags {
        fadt = fadt.flag(flag);
    }
    fadt.iapc_boot_arch = (HAS_I8042 | NO_VGA | NO_CMOS_CLOCK).into();
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = 1;
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.finalize()
}

fn madt(cpus: u8) -> impl Aml {
    let mut madt =
        MADT::new(OEM, TABLE, REVISION, LocalInterruptController::Address(layout::LOCAL_APIC));
    for id in 0..cpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    madt
}

fn dsdt(cpus: u8, slots: &[DeviceSlot]) -> impl Aml {
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, REVISION);
    let mut add = |name: &str, id: &dyn Aml, number: u8, resources: Vec<&dyn Aml>| {
        let id = Name::new("_HID".into(), id);
        let number = Name::new("_UID".into(), &number);
        let has_resources = !resources.is_empty();
        let resources = Name::new("_CRS".into(), &ResourceTemplate::new(resources));
        let mut parts: Vec<&dyn Aml> = vec![&id, &number];
        if has_resources {
            parts.push(&resources);
        }
        dsdt.append_slice(&encode(&aml::Device::new(
            format!("\\_SB_.{name}").as_str().into(),
            parts,
        )));
    };
    let ports = |first, count| aml::IO::new(first, first, 1, count);

    for id in 0..cpus {
        add(&format!("C{id:03}"), &"ACPI0007", id, vec![]);
    }
    add(
        "COM1",
        &EISAName::new("PNP0501"),
        0,
        vec![&ports(layout::SERIAL_PORTS.start, 8), &edge_interrupt(layout::SERIAL_IRQ)],
    );
    let keyboard_ports =
        [layout::I8042_DATA_PORT, layout::I8042_COMMAND_PORT].map(|port| ports(port, 1));
    add(
        "PS2K",
        &EISAName::new("PNP0303"),
        0,
        vec![&keyboard_ports[0], &keyboard_ports[1], &edge_interrupt(layout::KEYBOARD_IRQ)],
    );
    add("PANI", &"QEMU0001", 0, vec![&ports(layout::PVPANIC_PORT, 1)]);
    add("PWRB", &EISAName::new("PNP0C0C"), 0, vec![]);
    for (number, slot) in (0..).zip(slots) {
        let registers = Memory32Fixed::new(true, slot.address, MMIO_SIZE);
        add(
            &format!("V{number:03}"),
            &"LNRO0005",
            number,
            vec![&registers, &edge_interrupt(slot.irq)],
        );
    }
    dsdt.append_slice(&encode(&Name::new(
        "_S5_".into(),
        &Package::new(vec![&layout::SLEEP_TYPE_OFF, &0u8]),
    )));
    dsdt.append_slice(&vmgenid_device());
    dsdt.append_slice(&generic_event_device());
    dsdt
}

/// Writes a new, random VM generation ID. Linux reseeds its random number generator when it is
/// notified that the ID has changed.
pub fn write_generation_id(memory: &GuestMemoryMmap) -> anyhow::Result<()> {
    let mut id = [0; 16];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
    Ok(memory.write_slice(&id, GuestAddress(layout::GENERATION_ID.into()))?)
}

/// The VMGenID device.
fn vmgenid_device() -> Vec<u8> {
    encode(&aml::Device::new(
        "\\_SB_.VGEN".into(),
        vec![
            &Name::new("_HID".into(), &"VMGENCTR"),
            &Name::new("_CID".into(), &"VM_Gen_Counter"),
            &Name::new("_DDN".into(), &"VM_Gen_Counter"),
            &Name::new("ADDR".into(), &Package::new(vec![&layout::GENERATION_ID, &0u32])),
        ],
    ))
}

/// A generic event device, with an interrupt for the power button and one for the generation ID.
fn generic_event_device() -> Vec<u8> {
    let button = aml::Path::new("\\_SB_.PWRB");
    let counter = aml::Path::new("\\_SB_.VGEN");
    let irqs = [layout::POWER_BUTTON_IRQ, layout::GENERATION_IRQ];
    let is_irq = irqs.each_ref().map(|irq| aml::Equal::new(&aml::Arg(0), irq));
    encode(&aml::Device::new(
        "\\_SB_.GED_".into(),
        vec![
            &Name::new("_HID".into(), &"ACPI0013"),
            &Name::new(
                "_CRS".into(),
                &ResourceTemplate::new(vec![&edge_interrupt(irqs[0]), &edge_interrupt(irqs[1])]),
            ),
            &aml::Method::new(
                "_EVT".into(),
                1,
                true,
                vec![
                    &aml::If::new(&is_irq[0], vec![&aml::Notify::new(&button, &NOTIFY_VALUE)]),
                    &aml::If::new(&is_irq[1], vec![&aml::Notify::new(&counter, &NOTIFY_VALUE)]),
                ],
            ),
        ],
    ))
}

/// An edge-triggered, active-high interrupt.
fn edge_interrupt(irq: u32) -> Interrupt {
    Interrupt::new(true, true, false, false, irq)
}
