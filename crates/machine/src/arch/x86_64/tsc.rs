//! Restoring the time stamp counters of a guest's vCPUs, in sync and never backwards.
//!
//! Writing each vCPU's saved value to its MSR guarantees neither. The values were read at different
//! moments, and KVM applies a heuristic to such writes: a value within a second of the VM's running
//! TSC is taken as an attempt to synchronise, and KVM keeps the running TSC instead. Linux 6.1
//! applies that to the first write too, which takes a guest that is under a second old back to 0.
//! So all vCPUs are given one TSC offset, to which KVM applies no heuristic.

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
    /// How to set the TSC. The first vCPU to be restored chooses the method for all of them.
    method: Mutex<Option<Method>>,
}

#[derive(Clone, Copy)]
enum Method {
    /// Set this offset, which KVM adds to the host's TSC.
    Offset(u64),
    /// Write the same value to each vCPU's MSR. Linux before 5.16 has no way to set the offset.
    Msr,
}

/// How far the guest itself has moved a vCPU's TSC, which is the value of `IA32_TSC_ADJUST`.
fn adjustment(state: &VcpuState) -> u64 {
    msrs::find(&state.msrs, msrs::TSC_ADJUST).unwrap_or(0)
}

impl SharedTsc {
    /// Chooses the latest of the saved TSCs as the value to continue from. The states were all read
    /// while no vCPU ran, so the guest has not seen a later value.
    pub fn new(states: &[VcpuState]) -> Self {
        let unadjusted = |state: &VcpuState| {
            Some(msrs::find(&state.msrs, msrs::TSC)?.wrapping_sub(adjustment(state)))
        };
        Self { start: states.iter().filter_map(unadjusted).max().unwrap_or(0), method: None.into() }
    }

    /// Sets the TSC of the vCPU that `state` is for.
    pub fn restore(&self, vcpu: &VcpuFd, state: &VcpuState) -> anyhow::Result<()> {
        let mut chosen = self.method.lock();
        let method = match *chosen {
            Some(method) => method,
            None => *chosen.insert(self.choose_method(vcpu)?),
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

    fn choose_method(&self, vcpu: &VcpuFd) -> anyhow::Result<Method> {
        let mut offset = 0;
        if access_offset(vcpu, KVM_GET_DEVICE_ATTR, &mut offset).is_err() {
            // Move the VM's TSC far from the saved value first. KVM then cannot mistake the real
            // write for an attempt to synchronise with it.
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
    // SAFETY: both requests read `attribute`, and read or write only the 8 bytes of `offset`, which
    // is borrowed for the whole call.
    super::ioctl_result(unsafe { ioctl_with_ref(vcpu, request, &attribute) })
}
