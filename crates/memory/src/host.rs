//! Probes of the host: its available memory, THP, swap, and ways to reclaim lazily freed memory.

use std::fs;
use std::sync::LazyLock;

use ebb_cgroup::Cgroup;
use procfs::{Current, Meminfo};

/// Whether at least 10% of the host's memory is available, and 10% of each enclosing cgroup's limit
/// is unused or holds only clean page cache.
pub(crate) fn has_spare_memory() -> bool {
    let host_has_room = match Meminfo::current() {
        Ok(info) => info.mem_available.is_some_and(|spare| spare >= info.mem_total / 10),
        // A jail has no /proc. `sysinfo` does not count the page cache as free, so this errs
        // towards finding the host short of memory.
        Err(_) => {
            let info = rustix::system::sysinfo();
            info.freeram >= info.totalram / 10
        }
    };
    let is_below_limit = |level: Cgroup| {
        level.limit().is_none_or(|limit| {
            let threshold = limit / 10 * 9;
            // The size of the clean page cache is slower to read, so it is read only when the usage
            // alone is over the threshold.
            level.amount("memory.current").is_some_and(|used| {
                used <= threshold || used.saturating_sub(level.clean_cache()) <= threshold
            })
        })
    };
    host_has_room && Cgroup::current().is_none_or(|cgroup| cgroup.ancestors().all(is_below_limit))
}

/// Whether the host has transparent huge pages set to `madvise` or `always`.
pub(crate) fn has_thp() -> bool {
    static RESULT: LazyLock<bool> = LazyLock::new(|| {
        match fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled") {
            Ok(modes) => !modes.contains("[never]"),
            // A jail has no /sys, so assume that THP is on. If it is off, the needless splits and
            // collapses cost only time.
            Err(_) => !std::path::Path::new("/sys/kernel/mm").exists(),
        }
    });
    *RESULT
}

/// This process's cgroup, if lazily freed pages can be reclaimed from it without swapping others
/// out.
pub(crate) fn reclaimable_cgroup() -> Option<Cgroup> {
    Cgroup::current()
        .filter(|cgroup| cgroup.holds_only(std::process::id()) && cgroup.takes_swappiness())
}

/// Whether this process has a way to drop lazily freed memory that swaps out no live page.
pub fn can_drop_lazy() -> bool {
    !has_swap() || reclaimable_cgroup().is_some()
}

/// Whether the host's swap has room for a block.
pub(crate) fn has_free_swap() -> bool {
    let info = rustix::system::sysinfo();
    info.freeswap.saturating_mul(info.mem_unit.into()) >= crate::BLOCK_SIZE
}

/// Whether the host has any swap.
pub fn has_swap() -> bool {
    rustix::system::sysinfo().totalswap > 0
}
