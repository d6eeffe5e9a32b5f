//! Reading and setting all of a vCPU's state.

use anyhow::{Context, ensure};
use kvm_bindings::kvm_xsave;
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};

use super::{SharedTsc, VcpuState, msrs, pdptrs, shadow_stack};

/// Gets and sets vCPU state, using the MSR list and the XSAVE size of the host's KVM.
pub struct StateAccess {
    msrs: Vec<u32>,
    /// Whether KVM's XSAVE area fits in [`VcpuState::xsave`]. With AMX it does not, and KVM would
    /// read past the end.
    xsave_fits: bool,
}

impl StateAccess {
    pub fn new(kvm: &Kvm, vm: &VmFd) -> anyhow::Result<Self> {
        let xsave_bytes = usize::try_from(vm.check_extension_int(Cap::Xsave2)).unwrap_or(0);
        Ok(Self { msrs: msrs::list(kvm)?, xsave_fits: xsave_bytes <= size_of::<kvm_xsave>() })
    }

    pub fn get(&self, vcpu: &VcpuFd) -> anyhow::Result<VcpuState> {
        self.check_xsave()?;
        // The MP state is read first, since reading it makes KVM process a pending INIT or SIPI,
        // which changes the rest of the state.
        let mp_state = vcpu.get_mp_state().context("KVM_GET_MP_STATE failed")?;
        // The MSRs are read before the local APIC. With APICv, any vCPU ioctl can make KVM deliver
        // an expired timer, which clears the deadline MSR and sets an interrupt bit in the APIC. If
        // the APIC were read first, the timer could be missing from both. In this order it is at
        // worst delivered twice.
        let msrs = msrs::save(vcpu, &self.msrs)?;
        let lapic = vcpu.get_lapic().context("KVM_GET_LAPIC failed")?;
        let sregs = vcpu.get_sregs().context("KVM_GET_SREGS failed")?;
        Ok(VcpuState {
            regs: vcpu.get_regs().context("KVM_GET_REGS failed")?,
            sregs,
            xsave: vcpu.get_xsave().context("KVM_GET_XSAVE failed")?.region.into(),
            xcrs: vcpu.get_xcrs().context("KVM_GET_XCRS failed")?,
            debug_regs: vcpu.get_debug_regs().context("KVM_GET_DEBUGREGS failed")?,
            lapic,
            msrs,
            events: vcpu.get_vcpu_events().context("KVM_GET_VCPU_EVENTS failed")?,
            mp_state,
            pdptrs: pdptrs::save(vcpu, &sregs)?,
            shadow_stack_pointer: shadow_stack::save(vcpu)?,
            is_timer_complete: true,
        })
    }

    /// Sets all of a vCPU's state.
    ///
    /// The order of the calls matters. The APIC's base address is among the special registers, the
    /// TSC deadline depends on the APIC and the TSC, and setting the general registers clears
    /// pending exceptions.
    pub fn set(&self, vcpu: &VcpuFd, state: &VcpuState, tsc: &SharedTsc) -> anyhow::Result<()> {
        self.check_xsave()?;
        vcpu.set_mp_state(state.mp_state).context("KVM_SET_MP_STATE failed")?;
        vcpu.set_regs(&state.regs).context("KVM_SET_REGS failed")?;
        vcpu.set_sregs(&state.sregs).context("KVM_SET_SREGS failed")?;
        if let Some(saved) = state.pdptrs {
            pdptrs::restore(vcpu, saved)?;
        }
        let region = state.xsave[..].try_into().context("the XSAVE area has the wrong size")?;
        let xsave = kvm_xsave { region, ..Default::default() };
        // SAFETY: `check_xsave` has shown that KVM reads no more than the size of `kvm_xsave`.
        unsafe { vcpu.set_xsave(&xsave) }.context("KVM_SET_XSAVE failed")?;
        vcpu.set_xcrs(&state.xcrs).context("KVM_SET_XCRS failed")?;
        vcpu.set_debug_regs(&state.debug_regs).context("KVM_SET_DEBUGREGS failed")?;
        vcpu.set_lapic(&state.lapic).context("KVM_SET_LAPIC failed")?;
        tsc.restore(vcpu, state)?;
        msrs::restore(vcpu, &state.msrs)?;
        if !state.is_timer_complete && msrs::find(&state.msrs, msrs::TSC_DEADLINE) == Some(0) {
            // This snapshot may have lost a timer interrupt. A guest copes with a spurious one, but
            // may wait for ever for a lost one. So set a deadline that has already passed, which
            // KVM ignores unless the timer is in TSC-deadline mode.
            msrs::write(vcpu, msrs::TSC_DEADLINE, 1)?;
        }
        shadow_stack::restore(vcpu, state)?;
        vcpu.set_vcpu_events(&state.events).context("KVM_SET_VCPU_EVENTS failed")
    }

    fn check_xsave(&self) -> anyhow::Result<()> {
        ensure!(self.xsave_fits, "the state of a vCPU with AMX cannot be read or set");
        Ok(())
    }
}
