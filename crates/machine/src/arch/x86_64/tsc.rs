//! Restoring the time stamp counters of a guest's vCPUs, in sync and never backwards.
//!
//! Writing each vCPU's saved value to its MSR does neither. The values were read at different moments, and KVM
//! guesses what a write means: if it is within a second of the VM's running TSC, KVM keeps that TSC instead. Linux 6.1
//! guesses so for the first write too, which takes a guest that is under a second old back to 0. So all vCPUs get one
//! TSC offset, which KVM takes as it is.

use anyhow::Context;
use kvm_bindings::{KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO, kvm_device_attr};
use kvm_ioctls::VcpuFd;
use libc::{_IOW, Ioctl};
use parking_lot::Mutex;
use vmm_sys_util::ioctl::ioctl_with_ref;

use super::{VcpuState, msrs};

const KVM_SET_DEVICE_ATTR: Ioctl = _IOW::<kvm_device_attr>(KVMIO, 0xe1);
const KVM_GET_DEVICE_ATTR: Ioctl = _IOW::<kvm_device_attr>(KVMIO, 0xe2);
/// This many cycles are well over a second on any CPU.
const FAR_AHEAD: u64 = 1 << 40;

/// The TSC that the vCPUs of one restore share.
pub struct SharedTsc {
    /// The latest of the saved values, without the guest's own adjustments.
    start: u64,
    /// The first vCPU to be restored decides this for all.
    method: Mutex<Option<Method>>,
}

#[derive(Clone, Copy)]
enum Method {
    /// What KVM adds to the host's TSC.
    Offset(u64),
    /// Linux before 5.16 can only be given the same value in each vCPU's MSR.
    Msr,
}

/// How far the guest itself has moved a vCPU's TSC.
fn adjustment(state: &VcpuState) -> u64 {
    msrs::find(&state.msrs, msrs::TSC_ADJUST).unwrap_or(0)
}

impl SharedTsc {
    /// The states were all read while no vCPU ran, so the guest has seen no later TSC than any of theirs.
    pub fn new(states: &[VcpuState]) -> Self {
        let unadjusted = |state: &VcpuState| {
            Some(msrs::find(&state.msrs, msrs::TSC)?.wrapping_sub(adjustment(state)))
        };
        Self { start: states.iter().filter_map(unadjusted).max().unwrap_or(0), method: None.into() }
    }

    /// Sets the TSC of the vCPU that `state` is for.
    pub fn restore(&self, vcpu: &VcpuFd, state: &VcpuState) -> anyhow::Result<()> {
        let mut decided = self.method.lock();
        let method = match *decided {
            Some(method) => method,
            None => *decided.insert(self.prepare(vcpu)?),
        };
        match method {
            Method::Offset(offset) => {
                let mut offset = offset.wrapping_add(adjustment(state));
                access_offset(vcpu, KVM_SET_DEVICE_ATTR, &mut offset)
                    .context("KVM cannot set the TSC offset")
            }
            Method::Msr => msrs::write(vcpu, msrs::TSC, self.start.wrapping_add(adjustment(state))),
        }
    }

    fn prepare(&self, vcpu: &VcpuFd) -> anyhow::Result<Method> {
        let mut offset = 0;
        if access_offset(vcpu, KVM_GET_DEVICE_ATTR, &mut offset).is_err() {
            // After this, KVM cannot take the first real value for an attempt to match the new VM's own TSC.
            msrs::write(vcpu, msrs::TSC, self.start.wrapping_add(FAR_AHEAD))?;
            return Ok(Method::Msr);
        }
        let now = msrs::read(vcpu, msrs::TSC)?.context("KVM cannot read the TSC")?;
        Ok(Method::Offset(offset.wrapping_add(self.start).wrapping_sub(now)))
    }
}

fn access_offset(vcpu: &VcpuFd, request: Ioctl, offset: &mut u64) -> std::io::Result<()> {
    let attribute = kvm_device_attr {
        group: KVM_VCPU_TSC_CTRL,
        attr: KVM_VCPU_TSC_OFFSET.into(),
        addr: std::ptr::from_mut(offset) as u64,
        flags: 0,
    };
    // SAFETY: both requests read `attribute`, and read or write only the 8 bytes of `offset`, which is borrowed for
    // the whole call.
    super::ioctl_result(unsafe { ioctl_with_ref(vcpu, request, &attribute) })
}
