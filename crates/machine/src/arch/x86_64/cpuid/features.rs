//! The CPUID bits of the features that a guest gets only on request.

use strum::{Display, IntoStaticStr, VariantArray};

use super::{EXTENDED_FEATURES, FEATURES, Leaf, find, registers};

/// A CPU feature that a guest gets only on request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum CpuFeature {
    /// VMX or SVM, for a hypervisor in the guest.
    Nested,
    /// Performance counters.
    Pmu,
    /// UMWAIT and TPAUSE, with which a guest can put a host CPU to sleep.
    Waitpkg,
    /// Intel's matrix extensions.
    Amx,
}

const STRUCTURED_FEATURES: u32 = 7;
const PERFORMANCE_MONITORING: u32 = 0xa;
const XSAVE: u32 = 0xd;

const EAX: usize = 0;
const ECX: usize = 2;
const EDX: usize = 3;

/// A set of CPUID bits, as (leaf, subleaf, register, mask).
type Bits = (u32, u32, usize, u32);

const VMX: Bits = (FEATURES, 0, ECX, 1 << 5);
const SVM: Bits = (EXTENDED_FEATURES, 0, ECX, 1 << 2);
const WAITPKG: Bits = (STRUCTURED_FEATURES, 0, ECX, 1 << 5);
const AMD_CORE_COUNTERS: Bits = (EXTENDED_FEATURES, 0, ECX, 1 << 23);
/// The TILECFG and TILEDATA bits of XCR0. XSETBV faults unless both are set together, and Linux
/// 5.17 to 6.3 offer TILECFG alone to a VMM that has not asked for permission to use TILEDATA.
const AMX_STATE: Bits = (XSAVE, 0, EAX, 0b11 << 17);

/// Whether a CPUID table advertises all that is needed to use `feature`.
pub(super) fn is_offered(leaves: &[Leaf], feature: CpuFeature) -> bool {
    let has = |(function, index, register, mask): Bits| {
        find(leaves, function, index).is_some_and(|leaf| registers(leaf)[register] & mask == mask)
    };
    match feature {
        CpuFeature::Nested => has(VMX) || has(SVM),
        CpuFeature::Pmu => {
            let version = find(leaves, PERFORMANCE_MONITORING, 0).map_or(0, |leaf| leaf.eax & 0xff);
            version > 0 || has(AMD_CORE_COUNTERS)
        }
        CpuFeature::Waitpkg => has(WAITPKG),
        CpuFeature::Amx => has(AMX_STATE),
    }
}

/// Clears the bits that advertise a feature, and the leaves that describe it.
pub(super) fn hide(leaves: &mut [Leaf], feature: CpuFeature) {
    let (bits, functions): (&[Bits], &[u32]) = match feature {
        CpuFeature::Nested => (&[VMX, SVM], &[0x8000_000a]),
        CpuFeature::Pmu => (
            &[
                // DTES64, DS-CPL and PDCM; the debug store.
                (FEATURES, 0, ECX, 1 << 2 | 1 << 4 | 1 << 15),
                (FEATURES, 0, EDX, 1 << 21),
                // Architectural LBRs; the extended performance monitoring leaf.
                (STRUCTURED_FEATURES, 0, EDX, 1 << 19),
                (STRUCTURED_FEATURES, 1, EAX, 1 << 8),
                AMD_CORE_COUNTERS,
            ],
            &[PERFORMANCE_MONITORING, 0x1c, 0x23, 0x8000_0022],
        ),
        CpuFeature::Waitpkg => (&[WAITPKG], &[]),
        CpuFeature::Amx => (
            &[
                AMX_STATE,
                // AMX-BF16, AMX-TILE and AMX-INT8; AMX-FP16; AMX-COMPLEX.
                (STRUCTURED_FEATURES, 0, EDX, 1 << 22 | 1 << 24 | 1 << 25),
                (STRUCTURED_FEATURES, 1, EAX, 1 << 21),
                (STRUCTURED_FEATURES, 1, EDX, 1 << 8),
            ],
            &[0x1d, 0x1e],
        ),
    };
    for leaf in leaves {
        let mut values = registers(leaf);
        let is_tile_layout =
            feature == CpuFeature::Amx && matches!((leaf.function, leaf.index), (XSAVE, 17 | 18));
        if functions.contains(&leaf.function) || is_tile_layout {
            values = [0; 4];
        }
        for &(function, index, register, mask) in bits {
            if (function, index) == (leaf.function, leaf.index) {
                values[register] &= !mask;
            }
        }
        [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = values;
    }
}
