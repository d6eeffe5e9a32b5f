//! The four top-level page table entries of 32-bit PAE paging.
//!
//! A CPU loads these PDPTRs when CR3 is written, and keeps using them even if the table in memory
//! changes. `KVM_SET_SREGS` reloads them from memory, so they are saved separately from the other
//! special registers.

use anyhow::Context;
use kvm_bindings::{KVM_SREGS2_FLAGS_PDPTRS_VALID, KVMIO, kvm_sregs, kvm_sregs2};
use kvm_ioctls::VcpuFd;
use libc::{_IOR, _IOW, Ioctl};
use vmm_sys_util::ioctl::{ioctl_with_mut_ref, ioctl_with_ref};

use super::ioctl_result;
use super::registers::CR4_PAE;

pub const KVM_GET_SREGS2: Ioctl = _IOR::<kvm_sregs2>(KVMIO, 0xcc);
const KVM_SET_SREGS2: Ioctl = _IOW::<kvm_sregs2>(KVMIO, 0xcd);
const VALID: u64 = KVM_SREGS2_FLAGS_PDPTRS_VALID as u64;

const CR0_PAGING: u64 = 1 << 31;
const EFER_LONG_MODE: u64 = 1 << 10;

/// Reads the PDPTRs. Returns `None` unless the vCPU uses 32-bit PAE paging.
pub fn save(vcpu: &VcpuFd, sregs: &kvm_sregs) -> anyhow::Result<Option<[u64; 4]>> {
    if sregs.cr0 & CR0_PAGING == 0 || sregs.cr4 & CR4_PAE == 0 || sregs.efer & EFER_LONG_MODE != 0 {
        return Ok(None);
    }
    let registers = read(vcpu)?;
    Ok((registers.flags & VALID != 0).then_some(registers.pdptrs))
}

/// Sets the PDPTRs. The caller must have restored the other special registers already.
pub fn restore(vcpu: &VcpuFd, pdptrs: [u64; 4]) -> anyhow::Result<()> {
    let registers = kvm_sregs2 { pdptrs, flags: VALID, ..read(vcpu)? };
    // SAFETY: the request only reads one structure of this type.
    ioctl_result(unsafe { ioctl_with_ref(vcpu, KVM_SET_SREGS2, &registers) })
        .context("KVM_SET_SREGS2 failed")
}

fn read(vcpu: &VcpuFd) -> anyhow::Result<kvm_sregs2> {
    let mut registers = kvm_sregs2::default();
    // SAFETY: the request writes one structure of this type, for which any bits are valid.
    ioctl_result(unsafe { ioctl_with_mut_ref(vcpu, KVM_GET_SREGS2, &mut registers) })
        .context("KVM_GET_SREGS2 failed; a guest with 32-bit PAE paging needs Linux 5.14")?;
    Ok(registers)
}
