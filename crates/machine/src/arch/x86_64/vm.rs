//! The x86-specific parts of a KVM VM and of its vCPUs.

use std::arch::x86_64::{__cpuid, CpuidResult};

use anyhow::{Context, bail, ensure};
use ebb_memory::GuestRam;
use kvm_bindings::*;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use libc::{_IO, _IOR, _IOWR, Ioctl};
use vm_memory::GuestMemoryBackend;

use super::kvm_bytes::list_to_bytes;
use super::{
    CpuFeature, CpuModel, LoadedKernel, cpuid, irqchip, layout, pdptrs, registers, shadow_stack,
};
use crate::{Boot, MachineConfig};

/// The x86-specific KVM requests that the seccomp filter must allow once the guest runs.
pub const RUNTIME_IOCTLS: [Ioctl; 15] = [
    _IOWR::<kvm_irqchip>(KVMIO, 0x62), // KVM_GET_IRQCHIP
    _IOR::<kvm_regs>(KVMIO, 0x81),     // KVM_GET_REGS
    _IO(KVMIO, 0xad),                  // KVM_KVMCLOCK_CTRL
    // The rest only read state, for a snapshot.
    _IOR::<kvm_clock_data>(KVMIO, 0x7c),
    _IOR::<kvm_sregs>(KVMIO, 0x83),
    _IOWR::<kvm_msrs>(KVMIO, 0x88),
    _IOR::<kvm_lapic_state>(KVMIO, 0x8e),
    _IOR::<kvm_mp_state>(KVMIO, 0x98),
    _IOR::<kvm_pit_state2>(KVMIO, 0x9f),
    _IOR::<kvm_vcpu_events>(KVMIO, 0x9f),
    _IOR::<kvm_debugregs>(KVMIO, 0xa1),
    _IOR::<kvm_xsave>(KVMIO, 0xa4),
    _IOR::<kvm_xcrs>(KVMIO, 0xa6),
    pdptrs::KVM_GET_SREGS2,
    shadow_stack::KVM_GET_ONE_REG,
];

const NO_HARDWARE_SUPPORT: &str = "this host has no VMX or SVM, so its KVM emulates kernel mode, which is too \
    slow and incomplete for stock Linux; use a host with hardware virtualisation, or the built-in guest";

/// Whether the CPU has VMX or SVM. A KVM without them emulates the guest's ring 0.
pub fn has_hardware_support() -> bool {
    __cpuid(1).ecx & 1 << 5 != 0 || __cpuid(0x8000_0001).ecx & 1 << 2 != 0
}

/// Whether this host is itself a guest.
pub fn is_nested() -> bool {
    __cpuid(1).ecx >> 31 != 0
}

/// Tells the guest that this vCPU has been paused, which Linux would otherwise report as a soft
/// lockup.
pub fn announce_pause(vcpu: &VcpuFd) {
    // This fails for a guest without kvmclock.
    let _ = vcpu.kvmclock_ctrl();
}

/// Sets a VM up as a PC, in the order that KVM requires: [`Self::new`], [`Self::set_up_vm`],
/// [`Self::create_vcpus`].
pub struct Platform<'a> {
    config: &'a MachineConfig,
    host: cpuid::Host,
    /// The leaves that all vCPUs have.
    common_table: Vec<kvm_cpuid_entry2>,
}

impl<'a> Platform<'a> {
    /// Reads the CPUID features that KVM supports. It is an error if the host lacks an optional
    /// feature that `config` asks for.
    pub fn new(kvm: &Kvm, config: &'a MachineConfig) -> anyhow::Result<Self> {
        if config.cpu_features.contains(&CpuFeature::Amx) {
            const ARCH_REQ_XCOMP_GUEST_PERM: usize = 0x1025;
            const XFEATURE_TILE_DATA: usize = 18;
            // If this fails, KVM does not offer AMX, which is reported below.
            // SAFETY: the request takes its argument by value.
            unsafe {
                libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_GUEST_PERM, XFEATURE_TILE_DATA)
            };
        }
        let supported = kvm
            .get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)
            .context("KVM_GET_SUPPORTED_CPUID failed")?;
        let native = cpuid::HOST_LEAVES.map(|function| {
            let CpuidResult { eax, ebx, ecx, edx } = __cpuid(function);
            kvm_cpuid_entry2 { function, eax, ebx, ecx, edx, ..Default::default() }
        });
        let host = cpuid::Host {
            supported: supported.as_slice().to_vec(),
            native: native.collect(),
            has_deadline_timer: kvm.check_extension(Cap::TscDeadlineTimer),
        };
        if let Some(missing) = config.cpu_features.iter().find(|&&feature| !host.offers(feature)) {
            bail!("this host's KVM does not offer {missing}; remove it from --cpu-features");
        }
        config.cpu_template.check_capabilities(kvm)?;
        let common_table = host.common_table(&config.cpu_features, &config.cpu_template)?;
        Ok(Self { config, host, common_table })
    }

    /// Creates the in-kernel interrupt controllers and the PIT. This must precede the vCPUs.
    pub fn set_up_vm(&self, vm: &VmFd) -> anyhow::Result<()> {
        vm.set_tss_address(layout::KVM_TSS).context("KVM_SET_TSS_ADDR failed")?;
        if !self.config.cpu_features.contains(&CpuFeature::Pmu) {
            // Hiding CPUID bits is not enough, since AMD's first four counters have none. The
            // capability exists from Linux 5.18, so an error is ignored.
            let args = [KVM_PMU_CAP_DISABLE.into(), 0, 0, 0];
            let _ = vm.enable_cap(&kvm_enable_cap {
                cap: KVM_CAP_PMU_CAPABILITY,
                args,
                ..Default::default()
            });
        }
        irqchip::create(vm)?;
        // A kernel without ACPI needs the PIT to boot. It costs a kernel thread, so the built-in
        // guest has none.
        if let Boot::Kernel { .. } = self.config.boot {
            let pit = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
            vm.create_pit2(pit).context("KVM_CREATE_PIT2 failed")?;
        }
        Ok(())
    }

    fn tables(&self) -> Vec<Vec<kvm_cpuid_entry2>> {
        let MachineConfig { cpus, has_smt, .. } = self.config;
        (0..*cpus)
            .map(|id| cpuid::table_for(self.common_table.clone(), id, *cpus, *has_smt))
            .collect()
    }

    /// The CPUID tables that a guest would get, as bytes.
    pub fn identity(&self) -> Vec<u8> {
        self.tables().iter().flat_map(|table| list_to_bytes(table)).flatten().collect()
    }

    fn create(
        &self,
        vm: &VmFd,
        ram: &GuestRam,
        tables: &[Vec<kvm_cpuid_entry2>],
    ) -> anyhow::Result<Vec<VcpuFd>> {
        let bits = self.host.address_bits();
        ensure!(
            ram.memory().last_addr().0.ilog2() < bits,
            "this CPU gives guests {bits} address bits, too few for that much RAM; use a smaller --memory"
        );
        ensure!(
            ram.readable().last_addr().0.ilog2() < bits,
            "this CPU gives guests {bits} address bits, too few for the RAM and the pmem images; use smaller ones"
        );
        let create = |id, table| {
            let vcpu = vm.create_vcpu(id)?;
            vcpu.set_cpuid2(&CpuId::from_entries(table)?)?;
            registers::set_firmware_state(&vcpu)?;
            self.config.cpu_template.apply_to_msrs(&vcpu)?;
            anyhow::Ok(vcpu)
        };
        let vcpus = (0..).zip(tables);
        vcpus
            .map(|(id, table)| {
                create(id, table).with_context(|| format!("KVM cannot create vCPU {id}"))
            })
            .collect()
    }

    /// Creates the vCPUs for a boot. The first is left at the kernel's entry point, and the others
    /// wait for the kernel to start them.
    pub fn create_vcpus(
        &self,
        vm: &VmFd,
        ram: &GuestRam,
        kernel: &LoadedKernel,
    ) -> anyhow::Result<(Vec<VcpuFd>, CpuModel)> {
        if kernel.is_linux && !has_hardware_support() {
            tracing::warn!("the guest is unlikely to boot: {NO_HARDWARE_SUPPORT}");
        }
        if let Some(template) = self.config.cpu_template.name {
            template.check_host(__cpuid(1).eax)?;
        }
        let cpuid = self.tables();
        let vcpus = self.create(vm, ram, &cpuid)?;
        registers::enter_kernel(&vcpus[0], ram.memory(), kernel.entry)
            .context("KVM cannot create vCPU 0")?;
        let tsc_khz = vcpus[0].get_tsc_khz().unwrap_or(0);
        Ok((vcpus, CpuModel { cpuid, tsc_khz }))
    }

    /// Creates the vCPUs for a restore, with the snapshot's CPUID and TSC frequency. It is an error
    /// if this host cannot provide those.
    pub fn recreate_vcpus(
        &self,
        vm: &VmFd,
        ram: &GuestRam,
        model: &CpuModel,
    ) -> anyhow::Result<(Vec<VcpuFd>, CpuModel)> {
        /// Hosts measure the same TSC a little differently at each boot. KVM has the same
        /// tolerance.
        const TOLERANCE_PPM: u64 = 250;
        let offered = self.tables();
        ensure!(model.cpuid.len() == offered.len(), "it has the wrong number of CPUID tables");
        cpuid::compatibility::check(&model.cpuid[0], &offered[0])?;
        let vcpus = self.create(vm, ram, &model.cpuid)?;
        let khz = model.tsc_khz;
        let host_khz = vcpus[0].get_tsc_khz().unwrap_or(0);
        let difference = u64::from(host_khz.abs_diff(khz));
        if khz > 0 && difference * 1_000_000 > u64::from(khz) * TOLERANCE_PPM {
            vcpus.iter().try_for_each(|vcpu| vcpu.set_tsc_khz(khz)).with_context(|| {
                format!(
                    "its TSC ran at {khz} kHz, and KVM cannot scale this host's {host_khz} kHz to that"
                )
            })?;
        }
        Ok((vcpus, model.clone()))
    }
}

/// The message for a `KVM_EXIT_INTERNAL_ERROR` exit, with its likely cause.
pub fn explain_internal_error(vcpu: &mut VcpuFd) -> String {
    // SAFETY: the exit reason says that this member of the union is the valid one.
    let kind = unsafe { vcpu.get_kvm_run().__bindgen_anon_1.internal.suberror };
    let address = vcpu.get_regs().map_or(0, |registers| registers.rip);
    if kind != KVM_INTERNAL_ERROR_EMULATION {
        format!(
            "KVM hit internal error {kind} with the guest at {address:#x}; the host's kernel log may say why"
        )
    } else if has_hardware_support() {
        format!(
            "KVM cannot emulate the guest's instruction at {address:#x}: most likely the guest jumped outside \
             its RAM or used a vector instruction on a device; check the kernel and its --memory"
        )
    } else {
        format!("KVM cannot emulate the guest's instruction at {address:#x}: {NO_HARDWARE_SUPPORT}")
    }
}
