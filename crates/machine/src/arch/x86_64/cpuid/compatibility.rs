//! Checking that a guest that was saved on one CPU can be restored on another.

use anyhow::{bail, ensure};

use super::{ADDRESS_SIZES, EXTENDED_FEATURES, FEATURES, Leaf, VENDOR, find, registers};

/// The registers that list features, as (leaf, subleaf, index from EAX to EDX).
const FEATURE_REGISTERS: [(u32, u32, usize); 17] = [
    (FEATURES, 0, 2),
    (FEATURES, 0, 3),
    (7, 0, 1),
    (7, 0, 2),
    (7, 0, 3),
    (7, 1, 0),
    (7, 1, 3),
    (7, 2, 3),
    // The XSAVE state components, and the XSAVE instruction variants.
    (0xd, 0, 0),
    (0xd, 1, 0),
    (0xd, 1, 2),
    // KVM's paravirtual features.
    (0x4000_0001, 0, 0),
    (EXTENDED_FEATURES, 0, 2),
    (EXTENDED_FEATURES, 0, 3),
    // The invariant TSC, and AMD's further instructions and speculation controls.
    (0x8000_0007, 0, 3),
    (ADDRESS_SIZES, 0, 1),
    (0x8000_0021, 0, 0),
];
const REMEDY: &str = "restore it on the kind of CPU and kernel that saved it";

/// Fails if this CPU is from another vendor, or lacks a feature of the `saved` CPUID table.
/// `offered` is the table that the same machine would get if it booted on this host.
pub fn check(saved: &[Leaf], offered: &[Leaf]) -> anyhow::Result<()> {
    let read = |table, function, index| find(table, function, index).map_or([0; 4], registers);
    let vendor = |table| {
        let [_, b, c, d] = read(table, VENDOR, 0).map(u32::to_le_bytes);
        [b, d, c].as_flattened().escape_ascii().to_string()
    };
    let saved_vendor = vendor(saved);
    let host_vendor = vendor(offered);
    ensure!(
        saved_vendor == host_vendor,
        "it was saved on a CPU from {saved_vendor}, and this one is from {host_vendor}; {REMEDY}"
    );
    for (function, index, register) in FEATURE_REGISTERS {
        let missing =
            read(saved, function, index)[register] & !read(offered, function, index)[register];
        if missing != 0 {
            let name = ["EAX", "EBX", "ECX", "EDX"][register];
            bail!(
                "this CPU lacks features that the guest has: CPUID leaf {function:#x}, subleaf {index}, {name} bits {missing:#x}; {REMEDY}"
            );
        }
    }
    Ok(())
}
