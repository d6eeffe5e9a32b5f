//! All that the kernel charges to a VMM.

use ebb_cgroup::{Cgroup, parse};
use procfs::process::Status;

use super::proc_file;
use crate::Usage;

/// The usage of the VMM with this process ID.
pub fn usage_of(pid: u32) -> Option<Usage> {
    let status = proc_file::read(&std::fs::File::open(format!("/proc/{pid}/status")).ok()?)?;
    let own = Cgroup::of(pid).and_then(|cgroup| cgroup.owned_by(pid));
    let stat = own.as_ref().and_then(|cgroup| cgroup.read("memory.stat"));
    let current = own.as_ref().and_then(|cgroup| cgroup.amount("memory.current"));
    usage(&status, own.as_ref().zip(stat.as_deref()), current.unwrap_or(0))
}

/// A process's anonymous, shared and hugetlb memory.
pub(crate) fn held(status: &Status) -> Option<u64> {
    Some((status.rssanon? + status.rssshmem? + status.hugetlbpages.unwrap_or(0)) << 10)
}

/// What a process has in swap. `VmSwap` leaves out a memfd backing, so the figure of the process's
/// `own` cgroup is used if that is larger.
pub(crate) fn swapped(status: &Status, own: Option<&Cgroup>) -> Option<u64> {
    Some(
        (status.vmswap? << 10)
            .max(own.and_then(|cgroup| cgroup.amount("memory.swap.current")).unwrap_or(0)),
    )
}

/// The mapped page cache in a `memory.stat`. `file_mapped` also counts shared memory, which is not
/// cache.
pub(super) fn mapped_cache(stat: &str) -> u64 {
    let stat = |key| parse::keyed(stat, key).unwrap_or(0);
    stat("file_mapped").saturating_sub(stat("shmem"))
}

/// The swap cache in a `memory.stat` that no process has mapped.
///
/// `swapcached` includes mapped pages, which `anon` counts too. The LRU lists have each page once,
/// so what they hold beyond `anon` and `shmem` is the unmapped part.
pub(super) fn unmapped_swap_cache(stat: &str) -> u64 {
    let stat = |key| parse::keyed(stat, key).unwrap_or(0);
    let listed = stat("active_anon") + stat("inactive_anon") + stat("unevictable");
    stat("swapcached").min(listed.saturating_sub(stat("anon") + stat("shmem")))
}

/// A process's usage. `own` is the cgroup that it has to itself, if any, with the text of that
/// cgroup's `memory.stat`, and `current` is its `memory.current`.
pub(super) fn usage(status: &Status, own: Option<(&Cgroup, &str)>, current: u64) -> Option<Usage> {
    let of_process = held(status)? + (status.vmpte? << 10);
    let swapped = swapped(status, own.map(|(cgroup, _)| cgroup))?;
    let Some((_, stat)) = own else {
        return Some(Usage { total: of_process, cache: 0, swapped });
    };
    let stat = |key| parse::keyed(stat, key).unwrap_or(0);
    // hugetlb pages are charged only where cgroups are mounted with `memory_hugetlb_accounting`.
    let hugetlb = (status.hugetlbpages.unwrap_or(0) << 10).saturating_sub(stat("hugetlb"));
    let cache = stat("file").saturating_sub(stat("shmem"));
    Some(Usage {
        // If the process has been moved here, its earlier memory stays charged to the old cgroup,
        // so `memory.current` can be less than what it holds.
        total: (current + hugetlb).max(held(status)? + cache),
        cache,
        swapped,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swap_cache_that_is_mapped_again_is_left_out() {
        let stat = |anon| {
            format!(
                "anon {anon}\nshmem 5\nswapcached 30\ninactive_anon 60\nactive_anon 35\nunevictable 10\n"
            )
        };
        assert_eq!([50, 70, 90, 100].map(|anon| unmapped_swap_cache(&stat(anon))), [30, 30, 10, 0]);
    }
}
