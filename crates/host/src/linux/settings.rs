//! What differs between host kernels, and the settings of one that the service depends on.

use std::fs;

/// The running kernel's major and minor version.
fn version() -> (u8, u8) {
    procfs::KernelVersion::current().map_or((u8::MAX, 0), |version| (version.major, version.minor))
}

/// Whether `memory.reclaim` takes a swappiness, going by the version alone.
pub(crate) fn reclaim_takes_swappiness() -> bool {
    version() >= (6, 11)
}

/// Whether the kernel orders pages by generations, and not with the classic LRU.
fn has_mglru() -> bool {
    fs::read_to_string("/sys/kernel/mm/lru_gen/enabled").is_ok_and(|parts| parts.trim() != "0x0000")
}

/// MGLRU at first counted a refault only if the page was from the last generation that it had evicted.
/// Linux 6.1 does so, and 6.12 does not. The correction for it does no harm in between.
pub(crate) fn counts_only_recent_refaults() -> bool {
    version() < (6, 12) && has_mglru()
}

/// With `vm.swappiness=0`, reclaim from a cgroup never touches anonymous memory.
pub(crate) fn is_swappiness_zero() -> bool {
    fs::read_to_string("/proc/sys/vm/swappiness").is_ok_and(|value| value.trim() == "0")
}
