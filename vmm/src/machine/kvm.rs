//! Opening KVM, and making a virtual machine in it.

use std::os::fd::BorrowedFd;

use anyhow::{Context, anyhow, ensure};
use ebb_memory::GuestRam;
use ebb_units::Size;
use ebb_virtio::{Link, NOTIFY_OFFSET};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Cap, IoEventAddress, Kvm, NoDatamatch, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;

use super::layout::{self, Slot};

pub fn open() -> anyhow::Result<Kvm> {
    let kvm = Kvm::new().map_err(|error| {
        let remedy = match error.errno() {
            libc::EACCES | libc::EPERM => "add this user to the kvm group and log in again",
            _ => "turn on virtualisation and load kvm_intel or kvm_amd, or pass the device into the container",
        };
        anyhow!("cannot open /dev/kvm: {error}; {remedy}")
    })?;
    for capability in [Cap::UserMemory, Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd] {
        ensure!(
            kvm.check_extension(capability),
            "/dev/kvm does not offer {capability:?}; use a newer kernel"
        );
    }
    Ok(kvm)
}

/// Whether the CPU has VMX or SVM. A KVM without them emulates the guest's ring 0.
pub fn has_hardware_support() -> bool {
    use std::arch::x86_64::__cpuid;
    __cpuid(1).ecx & 1 << 5 != 0 || __cpuid(0x8000_0001).ecx & 1 << 2 != 0
}

/// # Safety
///
/// `ram` must stay mapped for as long as a vCPU of the machine can run.
pub unsafe fn create_vm(kvm: &Kvm, ram: &GuestRam) -> anyhow::Result<VmFd> {
    let vm = kvm.create_vm().context("KVM cannot create a virtual machine")?;
    vm.set_tss_address(layout::KVM_TSS).context("KVM refuses the task state address")?;
    let started = std::time::Instant::now();
    for (slot, region) in (0..).zip(ram.memory().iter()) {
        let region = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: region.start_addr().0,
            memory_size: region.len(),
            userspace_addr: region.as_ptr() as u64,
        };
        // SAFETY: the regions do not overlap, and the caller keeps them mapped.
        unsafe { vm.set_user_memory_region(region) }.map_err(|error| {
            anyhow!(
                "KVM refuses {} of RAM: {error}; use a smaller --memory",
                Size(ram.options().size)
            )
        })?;
    }
    // A KVM that shadows page tables allocates for every page here.
    tracing::debug!("KVM took {} us to take in the RAM", started.elapsed().as_micros());
    vm.create_irq_chip().context("KVM cannot create the interrupt controllers")?;
    Ok(vm)
}

/// Lets a device's kicks and interrupts pass through KVM without stopping a vCPU.
pub fn wire(vm: &VmFd, link: &Link, slot: Slot) -> anyhow::Result<()> {
    let notify = IoEventAddress::Mmio(u64::from(slot.address) + NOTIFY_OFFSET);
    vm.register_ioevent(&duplicate(link.kick_fd())?, &notify, NoDatamatch)
        .context("KVM refuses an ioeventfd")?;
    vm.register_irqfd(&duplicate(link.interrupt_fd())?, slot.line).context("KVM refuses an irqfd")
}

fn duplicate(event: BorrowedFd<'_>) -> std::io::Result<EventFd> {
    use std::os::fd::{FromRawFd, IntoRawFd};
    // SAFETY: the descriptor is a new duplicate of an eventfd, and nothing else owns it.
    Ok(unsafe { EventFd::from_raw_fd(event.try_clone_to_owned()?.into_raw_fd()) })
}
