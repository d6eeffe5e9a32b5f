//! KVM's in-kernel interrupt controllers: the two 8259 PICs and the I/O APIC.

use anyhow::Context;
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_irqchip,
};
use kvm_ioctls::VmFd;

const PICS: [u32; 2] = [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE];
const REDIRECTION_MASKED: u64 = 1 << 16;

/// Creates the controllers, with every IRQ masked.
///
/// KVM's PICs start unmasked at vector 0, and Linux never programs them on a hardware-reduced ACPI
/// machine. An early IRQ would then reach the guest as a CPU exception.
pub fn create(vm: &VmFd) -> anyhow::Result<()> {
    vm.create_irq_chip().context("KVM_CREATE_IRQCHIP failed")?;
    for chip_id in PICS {
        let mut state = read(vm, chip_id).context("KVM_GET_IRQCHIP failed")?;
        state.chip.pic.imr = 0xff;
        vm.set_irqchip(&state).context("KVM_SET_IRQCHIP failed")?;
    }
    Ok(())
}

/// Whether `irq` is unmasked at the I/O APIC or at a PIC. Returns `true` if the state cannot be
/// read.
pub fn is_unmasked(vm: &VmFd, irq: u32) -> bool {
    let irq = irq as usize;
    let at_io_apic = read(vm, KVM_IRQCHIP_IOAPIC).map_or(true, |state| {
        // SAFETY: the chip ID selects this member of the union, and any bits make a valid entry.
        unsafe { state.chip.ioapic.redirtbl[irq].bits & REDIRECTION_MASKED == 0 }
    });
    if at_io_apic {
        return true;
    }
    let Some(&chip_id) = PICS.get(irq / 8) else { return false };
    let Ok(state) = read(vm, chip_id) else { return true };
    // SAFETY: the chip ID selects this member of the union.
    let mask = unsafe { state.chip.pic.imr };
    mask & (1 << (irq % 8)) == 0
}

/// The state of both PICs and of the I/O APIC.
pub fn states(vm: &VmFd) -> anyhow::Result<Vec<kvm_irqchip>> {
    let chips = PICS.into_iter().chain([KVM_IRQCHIP_IOAPIC]);
    chips.map(|chip_id| read(vm, chip_id).context("KVM_GET_IRQCHIP failed")).collect()
}

fn read(vm: &VmFd, chip_id: u32) -> Result<kvm_irqchip, kvm_ioctls::Error> {
    let mut state = kvm_irqchip { chip_id, ..Default::default() };
    vm.get_irqchip(&mut state).map(|()| state)
}
