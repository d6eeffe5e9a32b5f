//! Opening KVM, and making a virtual machine in it.

use std::arch::x86_64::{__cpuid, CpuidResult};
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use ebb_memory::GuestRam;
use ebb_units::Size;
use ebb_virtio::{Link, NOTIFY_OFFSET};
use kvm_bindings::*;
use kvm_ioctls::{Cap, IoEventAddress, Kvm, NoDatamatch, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::eventfd::EventFd;

use super::layout::{self, Slot};
use super::{cpuid, irqchip};
use crate::config::{Boot, Config, CpuFeature};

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
    __cpuid(1).ecx & 1 << 5 != 0 || __cpuid(0x8000_0001).ecx & 1 << 2 != 0
}

/// What the host offers a guest's CPUs. It is an error if that lacks a feature that is `wanted`.
pub fn host_cpu(kvm: &Kvm, wanted: &[CpuFeature]) -> anyhow::Result<cpuid::Host> {
    if wanted.contains(&CpuFeature::Amx) {
        const ARCH_REQ_XCOMP_GUEST_PERM: usize = 0x1025;
        const XFEATURE_TILE_DATA: usize = 18;
        // If this fails, KVM does not offer AMX, which is reported below.
        // SAFETY: the request takes its argument by value.
        unsafe {
            libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_GUEST_PERM, XFEATURE_TILE_DATA)
        };
    }
    let supported =
        kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("KVM_GET_SUPPORTED_CPUID failed")?;
    let own = cpuid::HOST_LEAVES.map(|function| {
        let CpuidResult { eax, ebx, ecx, edx } = __cpuid(function);
        kvm_cpuid_entry2 { function, eax, ebx, ecx, edx, ..Default::default() }
    });
    let host = cpuid::Host {
        supported: supported.as_slice().to_vec(),
        own: own.collect(),
        has_deadline_timer: kvm.check_extension(Cap::TscDeadlineTimer),
    };
    if let Some(missing) = wanted.iter().find(|&&feature| !host.offers(feature)) {
        bail!("this host's KVM does not offer {}; remove it from --cpu-features", missing.name());
    }
    Ok(host)
}

/// # Safety
///
/// `ram` must stay mapped for as long as a vCPU of the machine can run.
pub unsafe fn create_vm(kvm: &Kvm, ram: &GuestRam, config: &Config) -> anyhow::Result<VmFd> {
    let vm = kvm.create_vm().context("KVM cannot create a virtual machine")?;
    vm.set_tss_address(layout::KVM_TSS).context("KVM refuses the task state address")?;
    if !config.cpu_features.contains(&CpuFeature::Pmu) {
        // AMD's first four counters have no CPUID bit to hide. Linux has this switch from 5.18.
        let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
        let _ = vm.enable_cap(&kvm_enable_cap {
            cap: KVM_CAP_PMU_CAPABILITY,
            args,
            ..Default::default()
        });
    }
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
    irqchip::create(&vm)?;
    // A kernel without ACPI needs the PIT to boot. It costs a kernel thread, which the built-in guest is spared.
    if let Boot::Kernel { .. } = config.boot {
        let pit = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
        vm.create_pit2(pit).context("KVM_CREATE_PIT2 failed")?;
    }
    Ok(vm)
}

/// Lets a device's kicks and interrupts pass through KVM without stopping a vCPU.
pub fn wire(vm: &Arc<VmFd>, link: &Link, slot: Slot) -> anyhow::Result<()> {
    let probed = Arc::clone(vm);
    link.set_irq_probe(move || irqchip::is_unmasked(&probed, slot.line));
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
