//! What each vCPU's CPUID instruction returns. This is a pure function of the table that KVM
//! supports, so that it can be tested for CPUs that are not at hand.

pub mod compatibility;
mod features;
#[cfg(test)]
mod tests;
mod topology;

use std::ops::Range;

use anyhow::ensure;
use kvm_bindings::kvm_cpuid_entry2 as Leaf;
use strum::VariantArray;

pub use self::features::CpuFeature;
use super::cpu_template::CpuTemplate;

const VENDOR: u32 = 0;
const FEATURES: u32 = 1;
const EXTENDED_FEATURES: u32 = 0x8000_0001;
const ADDRESS_SIZES: u32 = 0x8000_0008;
/// The brand string and the L1 and L2 caches. KVM leaves some of these empty, depending on its
/// version.
pub const HOST_LEAVES: Range<u32> = 0x8000_0002..0x8000_0007;

/// The CPUID features that the host can give to a guest.
pub struct Host {
    /// The table that `KVM_GET_SUPPORTED_CPUID` returns.
    pub supported: Vec<Leaf>,
    /// The [`HOST_LEAVES`], as the CPUID instruction returns them on the host.
    pub native: Vec<Leaf>,
    /// Whether KVM emulates the TSC-deadline mode of the local APIC's timer.
    pub has_deadline_timer: bool,
}

impl Host {
    /// The width of a guest physical address.
    pub fn address_bits(&self) -> u32 {
        let Some(leaf) = find(&self.supported, ADDRESS_SIZES, 0) else { return 36 };
        // The guest width is nonzero when nested paging supports fewer address bits than the CPU
        // does.
        let [cpu_bits, _, guest_bits, _] = leaf.eax.to_le_bytes();
        u32::from(if guest_bits > 0 { guest_bits } else { cpu_bits })
    }

    pub fn offers(&self, feature: CpuFeature) -> bool {
        features::is_offered(&self.supported, feature)
    }

    /// The leaves that all vCPUs have. Optional features are hidden unless they are `wanted`.
    pub fn common_table(
        &self,
        wanted: &[CpuFeature],
        template: &CpuTemplate,
    ) -> anyhow::Result<Vec<Leaf>> {
        let mut leaves = self.supported.clone();
        for leaf in &mut leaves {
            if leaf.function == FEATURES {
                // The TSC-deadline bit.
                set(&mut leaf.ecx, 24..25, self.has_deadline_timer.into());
                // The hypervisor-present bit.
                set(&mut leaf.ecx, 31..32, 1);
            } else if registers(leaf) == [0; 4]
                && let Some(native) = find(&self.native, leaf.function, 0)
            {
                [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = registers(native);
            }
        }
        for &feature in CpuFeature::VARIANTS {
            if !(wanted.contains(&feature) && self.offers(feature)) {
                features::hide(&mut leaves, feature);
            }
        }
        template.apply_to_cpuid(&mut leaves)?;
        // The VMM has to prepare for each of these, and cannot save some.
        for &feature in CpuFeature::VARIANTS {
            ensure!(
                wanted.contains(&feature) || !features::is_offered(&leaves, feature),
                "the CPU template turns on the feature {feature}, which only `ebb run --cpu-features` can"
            );
        }
        Ok(leaves)
    }
}

/// The table of vCPU `id` out of `cpus`, which is the `common` one with the vCPU's place in the topology.
pub fn table_for(common: Vec<Leaf>, id: u8, cpus: u8, has_smt: bool) -> Vec<Leaf> {
    let threads_per_core = if has_smt && cpus > 1 { 2 } else { 1 };
    topology::describe(common, id.into(), cpus.into(), threads_per_core)
}

fn find(leaves: &[Leaf], function: u32, index: u32) -> Option<&Leaf> {
    leaves.iter().find(|leaf| (leaf.function, leaf.index) == (function, index))
}

fn registers(leaf: &Leaf) -> [u32; 4] {
    [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]
}

/// Replaces the bit field `bits` of `register` with `value`.
fn set(register: &mut u32, bits: Range<u32>, value: u32) {
    let width = bits.end - bits.start;
    let mask = (u32::MAX >> (32 - width)) << bits.start;
    *register = (*register & !mask) | ((value << bits.start) & mask);
}
