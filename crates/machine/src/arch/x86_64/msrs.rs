//! Saving and restoring a vCPU's model-specific registers.

use std::ops::Range;

use anyhow::{Context, ensure};
use kvm_bindings::{KVM_MAX_CPUID_ENTRIES, KVM_MAX_MSR_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

pub const TSC: u32 = 0x10;
pub const TSC_ADJUST: u32 = 0x3b;
pub const TSC_DEADLINE: u32 = 0x6e0;
const PERF_CAPABILITIES: u32 = 0x345;
/// `MSR_KVM_WALL_CLOCK` and `MSR_KVM_WALL_CLOCK_NEW`. Writing a guest address to one of these makes
/// KVM store the time at that address.
const WALL_CLOCKS: [u32; 2] = [0x11, 0x4b56_4d00];
/// The MTRRs: the variable ranges, the fixed ranges, and the default type. KVM emulates them, but
/// leaves them out of `KVM_GET_MSR_INDEX_LIST`.
const MTRRS: [Range<u32>; 5] =
    [0x200..0x210, 0x250..0x251, 0x258..0x25a, 0x268..0x270, 0x2ff..0x300];
/// The bit in ECX of CPUID leaf 1 that lets a guest read `PERF_CAPABILITIES`.
const CPUID_PDCM: u32 = 1 << 15;

fn entry(index: u32, data: u64) -> kvm_msr_entry {
    kvm_msr_entry { index, data, ..Default::default() }
}

/// The MSRs that a vCPU of this host may have.
pub fn list(kvm: &Kvm) -> anyhow::Result<Vec<u32>> {
    let listed = kvm.get_msr_index_list().context("KVM_GET_MSR_INDEX_LIST failed")?;
    Ok(listed.as_slice().iter().copied().chain(MTRRS.into_iter().flatten()).collect())
}

/// Looks up the value of the MSR `index` in a list of saved MSRs.
pub fn find(saved: &[kvm_msr_entry], index: u32) -> Option<u64> {
    saved.iter().find(|msr| msr.index == index).map(|msr| msr.data)
}

/// Reads one MSR. Returns `None` if the vCPU has no such MSR.
pub fn read(vcpu: &VcpuFd, index: u32) -> anyhow::Result<Option<u64>> {
    let mut one = Msrs::from_entries(&[entry(index, 0)])?;
    let count = vcpu
        .get_msrs(&mut one)
        .with_context(|| format!("KVM_GET_MSRS failed for MSR {index:#x}"))?;
    Ok((count == 1).then(|| one.as_slice()[0].data))
}

/// Writes one MSR. It is an error if KVM refuses the value.
pub fn write(vcpu: &VcpuFd, index: u32, data: u64) -> anyhow::Result<()> {
    let accepted = write_until_refused(vcpu, &[entry(index, data)])?;
    ensure!(accepted == 1, "KVM refuses to set MSR {index:#x} to {data:#x}");
    Ok(())
}

/// Writes MSRs in order, up to the first that KVM refuses. Returns how many it has accepted.
fn write_until_refused(vcpu: &VcpuFd, entries: &[kvm_msr_entry]) -> anyhow::Result<usize> {
    vcpu.set_msrs(&Msrs::from_entries(entries)?).context("KVM_SET_MSRS failed")
}

/// Reads those of `indices` that the vCPU has.
pub fn save(vcpu: &VcpuFd, indices: &[u32]) -> anyhow::Result<Vec<kvm_msr_entry>> {
    // KVM's list includes MSRs that this vCPU's CPUID lacks, and `KVM_GET_MSRS` stops at the
    // first of those. So each MSR is read separately.
    let mut saved = Vec::new();
    for &index in indices {
        saved.extend(read(vcpu, index)?.map(|data| entry(index, data)));
    }
    Ok(saved)
}

/// Writes all the saved MSRs except the TSC and the wall clocks. The caller must have restored the
/// TSC already, since `IA32_TSC_DEADLINE` is relative to it.
pub fn restore(vcpu: &VcpuFd, saved: &[kvm_msr_entry]) -> anyhow::Result<()> {
    // Writing a wall clock MSR makes KVM write to guest memory, which the guest may have reused
    // since its last request.
    let is_wanted = |msr: &&kvm_msr_entry| msr.index != TSC && !WALL_CLOCKS.contains(&msr.index);
    let wanted: Vec<_> = saved.iter().filter(is_wanted).copied().collect();
    // KVM takes one entry fewer than this limit in a call.
    for mut batch in wanted.chunks(KVM_MAX_MSR_ENTRIES - 1) {
        loop {
            let accepted = write_until_refused(vcpu, batch)?;
            let [refused, rest @ ..] = &batch[accepted..] else { break };
            ensure!(
                is_refusal_harmless(vcpu, refused)?,
                "KVM refuses to set MSR {:#x} to the guest's value, {:#x}; restore it on the kind of CPU and kernel that saved it",
                refused.index,
                refused.data
            );
            batch = rest;
        }
    }
    Ok(())
}

/// Whether the guest is unaffected by KVM's refusal to set an MSR.
///
/// KVM lists and reads some MSRs that it will not set, not even to the value that it gave. Without
/// a PMU, these are `PERF_CAPABILITIES` on Intel, and the core performance counters on AMD with
/// Linux 5.15.
fn is_refusal_harmless(vcpu: &VcpuFd, refused: &kvm_msr_entry) -> anyhow::Result<bool> {
    // Nothing is lost if the MSR has the saved value already. If this host lacks the MSR, a saved
    // value of 0 means that the guest has not used it.
    if read(vcpu, refused.index)?.unwrap_or(0) == refused.data {
        return Ok(true);
    }
    if refused.index != PERF_CAPABILITIES {
        return Ok(false);
    }
    // KVM takes `PERF_CAPABILITIES` from the host's CPU, so it differs between hosts. That does not
    // matter to a guest without PDCM, which cannot read it.
    let cpuid = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES).context("KVM_GET_CPUID2 failed")?;
    Ok(!cpuid.as_slice().iter().any(|leaf| leaf.function == 1 && leaf.ecx & CPUID_PDCM != 0))
}
