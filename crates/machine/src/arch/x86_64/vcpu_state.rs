//! The state of a vCPU, and its conversion to and from what snapshots store.

use ebb_snapshot::format;
use kvm_bindings::*;

use super::kvm_bytes::{from_bytes, list_from_bytes, list_to_bytes, to_bytes};

/// The state of one vCPU, as KVM gives it.
#[derive(Clone, Debug, PartialEq)]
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
    /// Whether the vCPU is running, halted, or waiting to be started.
    pub mp_state: kvm_mp_state,
    /// The page directory pointers, if the vCPU uses 32-bit PAE paging.
    pub pdptrs: Option<[u64; 4]>,
    /// The shadow stack pointer, if the vCPU has CET.
    pub shadow_stack_pointer: Option<u64>,
    /// Whether the MSRs were read before the local APIC. This is `false` for snapshots that lack
    /// the field, in which an expired timer may be missing from both.
    pub is_timer_complete: bool,
}

impl VcpuState {
    /// Whether the vCPU is waiting for an interrupt, or has not been started.
    pub fn is_idle(&self) -> bool {
        self.mp_state.mp_state != KVM_MP_STATE_RUNNABLE
    }

    pub(crate) fn to_saved(&self) -> format::Vcpu {
        format::Vcpu {
            regs: to_bytes(&self.regs),
            sregs: to_bytes(&self.sregs),
            xsave: self.xsave.clone(),
            xcrs: to_bytes(&self.xcrs),
            debug_regs: to_bytes(&self.debug_regs),
            lapic: to_bytes(&self.lapic),
            msrs: list_to_bytes(&self.msrs),
            events: to_bytes(&self.events),
            mp_state: to_bytes(&self.mp_state),
            pdptrs: self.pdptrs,
            shadow_stack_pointer: self.shadow_stack_pointer,
            is_timer_complete: self.is_timer_complete,
        }
    }

    pub(crate) fn from_saved(saved: &format::Vcpu) -> anyhow::Result<Self> {
        Ok(Self {
            regs: from_bytes(&saved.regs)?,
            sregs: from_bytes(&saved.sregs)?,
            xsave: saved.xsave.clone(),
            xcrs: from_bytes(&saved.xcrs)?,
            debug_regs: from_bytes(&saved.debug_regs)?,
            lapic: from_bytes(&saved.lapic)?,
            msrs: list_from_bytes(&saved.msrs)?,
            events: from_bytes(&saved.events)?,
            mp_state: from_bytes(&saved.mp_state)?,
            pdptrs: saved.pdptrs,
            shadow_stack_pointer: saved.shadow_stack_pointer,
            is_timer_complete: saved.is_timer_complete,
        })
    }
}
