//! Opening KVM, and the parts of a VM that are the same on every architecture.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use anyhow::{Context, anyhow};
use ebb_memory::GuestRam;
use ebb_units::Size;
use ebb_virtio::{NOTIFY_OFFSET, Notifiers};
use kvm_bindings::{
    KVM_MEM_READONLY, KVMIO, kvm_ioeventfd, kvm_irqfd, kvm_userspace_memory_region,
};
use kvm_ioctls::{Cap, IoEventAddress, Kvm, NoDatamatch, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion, GuestRegionMmap};
use vmm_sys_util::eventfd::EventFd;

use crate::allocator::{Allocator, DeviceSlot};
use crate::{MachineConfig, arch};

pub const KVM_GET_STATS_FD: libc::Ioctl = libc::_IO(KVMIO, 0xce);
const KVM_RUN: libc::Ioctl = libc::_IO(KVMIO, 0x80);

/// The `ioctl` requests that a machine makes to KVM while its guest runs.
pub const RUNTIME_IOCTLS: [&[libc::Ioctl]; 2] =
    [&[KVM_RUN, KVM_GET_STATS_FD], &arch::RUNTIME_IOCTLS];

/// The further requests of [`Machine::add_pmem`](crate::Machine::add_pmem).
pub const HOTPLUG_IOCTLS: [libc::Ioctl; 3] = [
    libc::_IOW::<kvm_userspace_memory_region>(KVMIO, 0x46),
    libc::_IOW::<kvm_irqfd>(KVMIO, 0x76),
    libc::_IOW::<kvm_ioeventfd>(KVMIO, 0x79),
];

/// Why this host's KVM cannot run a guest.
#[derive(Debug, thiserror::Error)]
#[error("{cause}; {remedy}")]
pub struct KvmError {
    /// The operation that failed, and its error.
    pub cause: String,
    /// What the user can do about it.
    pub remedy: &'static str,
}

/// Opens `/dev/kvm`, and checks that it has the capabilities that every machine needs.
pub fn open() -> Result<Kvm, KvmError> {
    let kvm = Kvm::new().map_err(|error| KvmError {
        cause: format!("cannot open /dev/kvm: {error}"),
        remedy: match error.errno() {
            libc::EACCES | libc::EPERM => "add this user to the kvm group and log in again",
            _ => "turn on virtualisation and load kvm_intel or kvm_amd, or pass the device into the container",
        },
    })?;
    let needed = [Cap::UserMemory, Cap::Irqchip, Cap::Irqfd, Cap::Ioeventfd, Cap::ImmediateExit];
    match needed.into_iter().find(|&capability| !kvm.check_extension(capability)) {
        Some(missing) => Err(KvmError {
            cause: format!("/dev/kvm does not offer {missing:?}"),
            remedy: "use a newer kernel",
        }),
        None => Ok(kvm),
    }
}

pub fn create_vm(kvm: &Kvm) -> Result<VmFd, KvmError> {
    kvm.create_vm().map_err(|error| KvmError {
        cause: format!("KVM cannot create a virtual machine: {error}"),
        remedy: "stop any other hypervisor on this host",
    })
}

/// Checks that this user can create a virtual machine.
pub fn probe_kvm() -> Result<(), KvmError> {
    create_vm(&open()?).map(drop)
}

/// Bytes that change whenever this host would give the machine other CPU features.
pub fn cpu_identity(config: &MachineConfig) -> anyhow::Result<Vec<u8>> {
    Ok(arch::Platform::new(&open()?, config)?.identity())
}

/// Gives each region of RAM and each pmem image a memory slot.
///
/// # Safety
///
/// `ram` must stay mapped for as long as a vCPU of the machine can run.
pub unsafe fn register_ram(
    vm: &VmFd,
    ram: &GuestRam,
    allocator: &mut Allocator,
) -> anyhow::Result<()> {
    let started = std::time::Instant::now();
    for region in ram.memory().iter() {
        // SAFETY: the caller keeps the region mapped.
        unsafe { register_region(vm, region, 0, allocator) }.map_err(|error| {
            anyhow!(
                "KVM cannot map {} of RAM: {error}; use a smaller --memory",
                Size(ram.options().size)
            )
        })?;
    }
    // SAFETY: the caller keeps these mapped too.
    ram.pmem().try_for_each(|region| unsafe { register_pmem(vm, region, allocator) })?;
    // A KVM that uses shadow page tables allocates metadata for every page here.
    tracing::debug!("KVM took {} us to register the RAM", started.elapsed().as_micros());
    Ok(())
}

/// Gives a pmem image a read-only memory slot. KVM reports a write to that as MMIO, which the bus
/// ignores.
///
/// # Safety
///
/// `region` must stay mapped for as long as a vCPU of the machine can run.
pub unsafe fn register_pmem(
    vm: &VmFd,
    region: &GuestRegionMmap,
    allocator: &mut Allocator,
) -> anyhow::Result<()> {
    // SAFETY: the caller keeps the region mapped.
    unsafe { register_region(vm, region, KVM_MEM_READONLY, allocator) }.map_err(|error| {
        anyhow!(
            "KVM cannot map a pmem image of {} read-only: {error}; give it with --disk PATH,ro",
            Size(region.len())
        )
    })
}

/// # Safety
///
/// `region` must stay mapped for as long as a vCPU of the machine can run.
unsafe fn register_region(
    vm: &VmFd,
    region: &GuestRegionMmap,
    flags: u32,
    allocator: &mut Allocator,
) -> Result<(), kvm_ioctls::Error> {
    let region = kvm_userspace_memory_region {
        slot: allocator.memory_slot(),
        flags,
        guest_phys_addr: region.start_addr().0,
        memory_size: region.len(),
        userspace_addr: region.as_ptr() as u64,
    };
    // SAFETY: the regions of one RAM do not overlap, and the caller keeps this one mapped.
    unsafe { vm.set_user_memory_region(region) }
}

/// Registers a device's ioeventfd and irqfd, so that neither direction exits to user space.
pub fn register_device(
    vm: &Arc<VmFd>,
    notifiers: &Notifiers,
    slot: DeviceSlot,
) -> anyhow::Result<()> {
    let probed = Arc::clone(vm);
    notifiers.set_irq_probe(move || arch::is_unmasked(&probed, slot.irq));
    let notify = IoEventAddress::Mmio(u64::from(slot.address) + NOTIFY_OFFSET);
    vm.register_ioevent(&duplicate(notifiers.kick_fd())?, &notify, NoDatamatch)
        .context("KVM_IOEVENTFD failed")?;
    vm.register_irqfd(&duplicate(notifiers.interrupt_fd())?, slot.irq).context("KVM_IRQFD failed")
}

fn duplicate(event: BorrowedFd<'_>) -> std::io::Result<EventFd> {
    use std::os::fd::{FromRawFd, IntoRawFd};
    // SAFETY: the descriptor is a new duplicate of an eventfd, and nothing else owns it.
    Ok(unsafe { EventFd::from_raw_fd(event.try_clone_to_owned()?.into_raw_fd()) })
}
