//! All that the kernel charges to a VMM.

use ebb_cgroup::{Cgroup, parse};
use procfs::process::Status;

use crate::Usage;

/// The usage of the VMM with this process ID.
pub fn usage_of(pid: u32) -> Option<Usage> {
    let status = super::process::read(&std::fs::File::open(format!("/proc/{pid}/status")).ok()?)?;
    read_usage(&status, Cgroup::of(pid).and_then(|cgroup| cgroup.owned_by(pid)).as_ref())
}

/// `own` is the cgroup that it has to itself.
pub(super) fn read_usage(status: &Status, own: Option<&Cgroup>) -> Option<Usage> {
    let stat = own.and_then(|cgroup| cgroup.read("memory.stat"));
    usage(status, own.zip(stat.as_deref()))
}

/// Its anonymous, shared and hugetlb memory.
pub(crate) fn held(status: &Status) -> Option<u64> {
    Some((status.rssanon? + status.rssshmem? + status.hugetlbpages.unwrap_or(0)) << 10)
}

/// The process's own figure leaves out a memfd backing.
pub(crate) fn swapped(status: &Status, own: Option<&Cgroup>) -> Option<u64> {
    Some(
        (status.vmswap? << 10)
            .max(own.and_then(|cgroup| cgroup.amount("memory.swap.current")).unwrap_or(0)),
    )
}

/// `own` is the cgroup that it has to itself, with the text of its `memory.stat`.
pub(super) fn usage(status: &Status, own: Option<(&Cgroup, &str)>) -> Option<Usage> {
    let of_process = held(status)? + (status.vmpte? << 10);
    let swapped = swapped(status, own.map(|(cgroup, _)| cgroup))?;
    let Some((cgroup, stat)) = own else {
        return Some(Usage { total: of_process, cache: 0, swapped });
    };
    let (amount, stat) =
        (|file| cgroup.amount(file).unwrap_or(0), |key| parse::keyed(stat, key).unwrap_or(0));
    // hugetlb pages are charged only where cgroups are mounted with `memory_hugetlb_accounting`.
    let hugetlb = (status.hugetlbpages.unwrap_or(0) << 10).saturating_sub(stat("hugetlb"));
    let cache = stat("file").saturating_sub(stat("shmem"));
    Some(Usage {
        // Memory stays charged to the cgroup that a process has been moved from.
        total: (amount("memory.current") + hugetlb).max(held(status)? + cache),
        cache,
        swapped,
    })
}
