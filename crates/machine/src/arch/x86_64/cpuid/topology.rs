//! The topology that a guest sees: one socket, with one or two threads on each of its cores.

use kvm_bindings::KVM_CPUID_FLAG_SIGNIFCANT_INDEX;

use super::{ADDRESS_SIZES, EXTENDED_FEATURES, FEATURES, Leaf, VENDOR, find, set};

const INTEL_CACHES: u32 = 4;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const AMD_TOPOLOGY_V2: u32 = 0x8000_0026;

/// Replaces the host's topology with that of vCPU `id` out of `cpus`, of which each core has
/// `threads`.
pub(super) fn describe(host: Vec<Leaf>, id: u32, cpus: u32, threads: u32) -> Vec<Leaf> {
    let apic_ids = cpus.next_power_of_two();
    // "AuthenticAMD" or "HygonGenuine".
    let is_amd = find(&host, VENDOR, 0)
        .is_some_and(|leaf| matches!(&leaf.ebx.to_le_bytes(), b"Auth" | b"Hygo"));
    let has_amd_topology = find(&host, AMD_TOPOLOGY, 0).is_some();
    let mut leaves = Vec::new();
    for mut leaf in host {
        match leaf.function {
            FEATURES => {
                // The top byte is the initial APIC ID. In the byte below it, AMD counts the logical
                // CPUs, and Intel counts the APIC IDs that are reserved for them.
                set(&mut leaf.ebx, 16..32, id << 8 | if is_amd { cpus } else { apic_ids });
                // The HTT bit, which marks that count as valid.
                set(&mut leaf.edx, 28..29, (cpus > 1).into());
            }
            INTEL_CACHES | AMD_CACHES if leaf.eax & 0x1f != 0 => {
                // Each core has its own L1 and L2 caches, and the socket shares the rest.
                let level = (leaf.eax >> 5) & 7;
                let in_socket = if leaf.function == INTEL_CACHES { apic_ids } else { cpus };
                let sharers = if level >= 3 { in_socket } else { threads };
                set(&mut leaf.eax, 14..26, sharers - 1);
                if leaf.function == INTEL_CACHES {
                    set(&mut leaf.eax, 26..32, apic_ids / threads - 1);
                }
            }
            TOPOLOGY | TOPOLOGY_V2 => {
                if leaf.index == 0 {
                    leaves.extend(levels(leaf.function, id, cpus, threads));
                }
                continue;
            }
            // CmpLegacy: the count in leaf 1 is of cores, not of threads.
            EXTENDED_FEATURES if is_amd => {
                set(&mut leaf.ecx, 1..2, (cpus > 1).into());
                // TOPOEXT, without which Linux does not look for threads in AMD's own leaf.
                leaf.ecx |= u32::from(threads > 1 && has_amd_topology) << 22;
            }
            ADDRESS_SIZES if is_amd => leaf.ecx = apic_ids.ilog2() << 12 | (cpus - 1),
            AMD_TOPOLOGY => {
                let core = id / threads;
                leaf.eax = id;
                leaf.ebx = ((threads - 1) << 8) | core;
                leaf.ecx = 0;
            }
            AMD_TOPOLOGY_V2 => continue,
            _ => {}
        }
        leaves.push(leaf);
    }
    leaves
}

/// The subleaves of an extended topology leaf: the thread level, the core level, and the invalid
/// level that ends the list.
fn levels(function: u32, id: u32, cpus: u32, threads: u32) -> [Leaf; 3] {
    const INVALID: u32 = 0;
    const THREAD: u32 = 1;
    const CORE: u32 = 2;
    let level = |index: u32, kind: u32, id_bits, count| Leaf {
        function,
        index,
        flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
        eax: id_bits,
        ebx: count,
        ecx: kind << 8 | index,
        edx: id,
        ..Default::default()
    };
    [
        level(0, THREAD, threads.ilog2(), threads),
        level(1, CORE, cpus.next_power_of_two().ilog2(), cpus),
        level(2, INVALID, 0, 0),
    ]
}
