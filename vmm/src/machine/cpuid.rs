//! What each vCPU is told about itself: one socket, with one thread on each of its cores.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const AMD_FEATURES: u32 = 0x8000_0001;
const SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const AMD_TOPOLOGY_V2: u32 = 0x8000_0026;

/// The bits of a guest physical address.
pub fn address_bits(supported: &CpuId) -> u32 {
    supported
        .as_slice()
        .iter()
        .find(|leaf| leaf.function == SIZES)
        .map_or(36, |leaf| leaf.eax & 0xff)
}

pub fn for_vcpu(
    supported: &CpuId,
    id: u8,
    cpus: u8,
    has_deadline_timer: bool,
) -> anyhow::Result<CpuId> {
    let (id, cpus) = (u32::from(id), u32::from(cpus));
    let ids = cpus.next_power_of_two();
    let is_amd = supported
        .as_slice()
        .iter()
        .any(|leaf| leaf.function == 0 && leaf.ebx.to_le_bytes() != *b"Genu");
    let mut leaves = Vec::new();
    for mut leaf in supported.as_slice().iter().copied() {
        match leaf.function {
            FEATURES => {
                set(&mut leaf.ebx, 16..32, id << 8 | cpus);
                set(&mut leaf.ecx, 24..25, has_deadline_timer.into());
                // There is a hypervisor, and the count above is valid.
                set(&mut leaf.ecx, 31..32, 1);
                set(&mut leaf.edx, 28..29, (cpus > 1).into());
            }
            INTEL_CACHES | AMD_CACHES if leaf.eax & 0x1f != 0 => {
                let is_shared = leaf.eax >> 5 & 7 >= 3;
                let sharers = if leaf.function == INTEL_CACHES { ids } else { cpus };
                set(&mut leaf.eax, 14..26, if is_shared { sharers - 1 } else { 0 });
                if leaf.function == INTEL_CACHES {
                    set(&mut leaf.eax, 26..32, ids - 1);
                }
            }
            TOPOLOGY | TOPOLOGY_V2 => {
                if leaf.index == 0 {
                    leaves.extend(levels(leaf.function, id, cpus));
                }
                continue;
            }
            // The count in the first leaf is of cores, not of threads.
            AMD_FEATURES if is_amd => set(&mut leaf.ecx, 1..2, (cpus > 1).into()),
            SIZES if is_amd => leaf.ecx = ids.ilog2() << 12 | (cpus - 1),
            AMD_TOPOLOGY => (leaf.eax, leaf.ebx, leaf.ecx) = (id, id, 0),
            AMD_TOPOLOGY_V2 => continue,
            _ => {}
        }
        leaves.push(leaf);
    }
    Ok(CpuId::from_entries(&leaves)?)
}

/// The thread level, the core level, and the end of the list.
fn levels(function: u32, id: u32, cpus: u32) -> [kvm_cpuid_entry2; 3] {
    [(0, 0, 1, 1), (1, cpus.next_power_of_two().ilog2(), cpus, 2), (2, 0, 0, 0)].map(
        |(index, id_bits, count, kind)| kvm_cpuid_entry2 {
            function,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax: id_bits,
            ebx: count,
            ecx: kind << 8 | index,
            edx: id,
            ..Default::default()
        },
    )
}

fn set(register: &mut u32, bits: std::ops::Range<u32>, value: u32) {
    let mask = u32::MAX >> (32 - (bits.end - bits.start)) << bits.start;
    *register = *register & !mask | value << bits.start & mask;
}
