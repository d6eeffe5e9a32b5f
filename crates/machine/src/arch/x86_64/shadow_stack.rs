//! Saving and restoring CET's shadow stack pointer. The rest of CET's state is in MSRs, but KVM
//! exposes the pointer only through `KVM_GET_ONE_REG` and `KVM_SET_ONE_REG`.

use anyhow::{Context, ensure};
use kvm_bindings::{KVM_REG_SIZE_U64, KVM_REG_X86, KVMIO, kvm_one_reg};
use kvm_ioctls::VcpuFd;
use libc::{_IOW, Ioctl};
use vmm_sys_util::ioctl::ioctl_with_ref;

use super::{VcpuState, msrs};

pub const KVM_GET_ONE_REG: Ioctl = _IOW::<kvm_one_reg>(KVMIO, 0xab);
const KVM_SET_ONE_REG: Ioctl = _IOW::<kvm_one_reg>(KVMIO, 0xac);
/// The ID of `KVM_REG_GUEST_SSP`: index 0 of type 3, the type for registers that KVM defines.
const GUEST_SSP: u64 = KVM_REG_X86 | KVM_REG_SIZE_U64 | 3 << 32;

const CR4_CET: u64 = 1 << 23;
const MSR_USER_CET: u32 = 0x6a0;
const MSR_SUPERVISOR_CET: u32 = 0x6a2;
const SHADOW_STACK_ENABLED: u64 = 1;

/// Reads the shadow stack pointer. Returns `None` if the vCPU has no shadow stacks, which KVM
/// supports from Linux 6.18.
pub fn save(vcpu: &VcpuFd) -> anyhow::Result<Option<u64>> {
    let mut pointer = 0;
    match access(vcpu, KVM_GET_ONE_REG, &mut pointer) {
        Ok(()) => Ok(Some(pointer)),
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(None),
        Err(error) => Err(error).context("KVM cannot read the shadow stack pointer"),
    }
}

/// Sets the saved pointer. A snapshot that has none is accepted unless the vCPU needs one.
pub fn restore(vcpu: &VcpuFd, state: &VcpuState) -> anyhow::Result<()> {
    let Some(mut pointer) = state.shadow_stack_pointer else {
        ensure!(
            !is_in_use(state),
            "a vCPU was using a shadow stack, and the snapshot lacks its pointer; save the guest again"
        );
        return Ok(());
    };
    access(vcpu, KVM_SET_ONE_REG, &mut pointer).context("KVM cannot set the shadow stack pointer")
}

/// Whether the vCPU's next return instruction would check the shadow stack.
fn is_in_use(state: &VcpuState) -> bool {
    let control = if state.sregs.ss.dpl == 3 { MSR_USER_CET } else { MSR_SUPERVISOR_CET };
    state.sregs.cr4 & CR4_CET != 0
        && msrs::find(&state.msrs, control).is_some_and(|bits| bits & SHADOW_STACK_ENABLED != 0)
}

fn access(vcpu: &VcpuFd, request: Ioctl, pointer: &mut u64) -> std::io::Result<()> {
    let register = kvm_one_reg { id: GUEST_SSP, addr: std::ptr::from_mut(pointer) as u64 };
    // SAFETY: both requests read `register`, whose ID limits KVM to the 8 bytes of `pointer`. That
    // is borrowed for the whole call.
    super::ioctl_result(unsafe { ioctl_with_ref(vcpu, request, &register) })
}
