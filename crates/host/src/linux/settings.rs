//! The differences between host kernels, and the kernel settings, that the service depends on.

use std::fs;

/// The running kernel's major and minor version.
fn version() -> (u8, u8) {
    procfs::KernelVersion::current().map_or((u8::MAX, 0), |version| (version.major, version.minor))
}

/// Whether `memory.reclaim` takes a swappiness, going by the version alone.
pub(crate) fn reclaim_takes_swappiness() -> bool {
    version() >= (6, 11)
}

/// Whether the multi-generational LRU (MGLRU) is turned on.
fn has_mglru() -> bool {
    fs::read_to_string("/sys/kernel/mm/lru_gen/enabled").is_ok_and(|parts| parts.trim() != "0x0000")
}

/// Whether the kernel counts a refault only if the page was in the last generation that MGLRU
/// evicted. Linux 6.1 does so, and 6.12 does not. The versions in between are treated like 6.1,
/// because the correction does no harm where it is not needed.
pub(crate) fn counts_only_recent_refaults() -> bool {
    version() < (6, 12) && has_mglru()
}

/// Whether `vm.swappiness` is 0, in which case reclaim from a cgroup never touches anonymous
/// memory.
pub(crate) fn is_swappiness_zero() -> bool {
    fs::read_to_string("/proc/sys/vm/swappiness").is_ok_and(|value| value.trim() == "0")
}
