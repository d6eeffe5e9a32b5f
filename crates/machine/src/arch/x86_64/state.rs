//! Reading and setting all of a vCPU's state.

use anyhow::{Context, ensure};
use kvm_bindings::*;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};

const MSR_TSC_DEADLINE: u32 = 0x6e0;
/// KVM keeps the MTRRs, but leaves them out of its list: the variable ranges, the fixed ones, and the default.
const MTRRS: [std::ops::Range<u32>; 5] =
    [0x200..0x210, 0x250..0x251, 0x258..0x25a, 0x268..0x270, 0x2ff..0x300];

/// The state of one vCPU, as KVM gives it.
#[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct VcpuState {
    /// The general-purpose registers.
    pub regs: kvm_regs,
    /// The segment and control registers.
    pub sregs: kvm_sregs,
    /// The x87, SSE and AVX registers.
    pub xsave: Vec<u32>,
    /// The extended control registers.
    pub xcrs: kvm_xcrs,
    /// The debug registers.
    pub debug_regs: kvm_debugregs,
    /// The local APIC.
    pub lapic: kvm_lapic_state,
    /// The model-specific registers that this vCPU has.
    pub msrs: Vec<kvm_msr_entry>,
    /// Pending exceptions, interrupts and NMIs.
    pub events: kvm_vcpu_events,
    /// Whether it is running, halted, or waiting to be started.
    pub mp_state: kvm_mp_state,
}

/// Gets and sets vCPU state, using the MSR list and the XSAVE size of the host's KVM.
pub struct StateAccess {
    msrs: Vec<u32>,
    /// Whether KVM's XSAVE area fits in [`VcpuState::xsave`]. With AMX it does not, and KVM would
    /// read past the end.
    xsave_fits: bool,
}

impl StateAccess {
    pub fn new(kvm: &Kvm, vm: &VmFd) -> anyhow::Result<Self> {
        let listed = kvm.get_msr_index_list().context("KVM_GET_MSR_INDEX_LIST failed")?;
        let mut msrs: Vec<_> =
            listed.as_slice().iter().copied().chain(MTRRS.into_iter().flatten()).collect();
        // The deadline is relative to the TSC, so it has to be set after that.
        msrs.sort_by_key(|&index| index == MSR_TSC_DEADLINE);
        let xsave_bytes = usize::try_from(vm.check_extension_int(Cap::Xsave2)).unwrap_or(0);
        Ok(Self { msrs, xsave_fits: xsave_bytes <= size_of::<kvm_xsave>() })
    }

    pub fn get(&self, vcpu: &VcpuFd) -> anyhow::Result<VcpuState> {
        self.check_xsave()?;
        // This comes first, since it makes KVM process a pending INIT or SIPI, which changes the rest.
        let mp_state = vcpu.get_mp_state().context("KVM_GET_MP_STATE failed")?;
        // KVM's list includes MSRs that this vCPU's CPUID lacks, and `KVM_GET_MSRS` stops at the
        // first of those. So each MSR is read separately.
        let msrs = self.msrs.iter().filter_map(|&index| {
            let mut one =
                Msrs::from_entries(&[kvm_msr_entry { index, ..Default::default() }]).ok()?;
            (vcpu.get_msrs(&mut one).ok()? == 1).then(|| one.as_slice()[0])
        });
        Ok(VcpuState {
            regs: vcpu.get_regs().context("KVM_GET_REGS failed")?,
            sregs: vcpu.get_sregs().context("KVM_GET_SREGS failed")?,
            xsave: vcpu.get_xsave().context("KVM_GET_XSAVE failed")?.region.into(),
            xcrs: vcpu.get_xcrs().context("KVM_GET_XCRS failed")?,
            debug_regs: vcpu.get_debug_regs().context("KVM_GET_DEBUGREGS failed")?,
            lapic: vcpu.get_lapic().context("KVM_GET_LAPIC failed")?,
            msrs: msrs.collect(),
            events: vcpu.get_vcpu_events().context("KVM_GET_VCPU_EVENTS failed")?,
            mp_state,
        })
    }

    /// The order matters: the APIC's base is among the special registers, the TSC deadline needs the APIC,
    /// and setting the registers clears pending exceptions.
    pub fn set(&self, vcpu: &VcpuFd, state: &VcpuState) -> anyhow::Result<()> {
        self.check_xsave()?;
        vcpu.set_mp_state(state.mp_state).context("KVM_SET_MP_STATE failed")?;
        vcpu.set_regs(&state.regs).context("KVM_SET_REGS failed")?;
        vcpu.set_sregs(&state.sregs).context("KVM_SET_SREGS failed")?;
        let region = state.xsave[..].try_into().context("the XSAVE area has the wrong size")?;
        let xsave = kvm_xsave { region, ..Default::default() };
        // SAFETY: KVM reads no more than this structure, as was just checked.
        unsafe { vcpu.set_xsave(&xsave) }.context("KVM_SET_XSAVE failed")?;
        vcpu.set_xcrs(&state.xcrs).context("KVM_SET_XCRS failed")?;
        vcpu.set_debug_regs(&state.debug_regs).context("KVM_SET_DEBUGREGS failed")?;
        vcpu.set_lapic(&state.lapic).context("KVM_SET_LAPIC failed")?;
        super::registers::set_msrs(vcpu, &state.msrs)?;
        vcpu.set_vcpu_events(&state.events).context("KVM_SET_VCPU_EVENTS failed")
    }

    fn check_xsave(&self) -> anyhow::Result<()> {
        ensure!(self.xsave_fits, "the state of a vCPU with AMX cannot be read or set");
        Ok(())
    }
}
