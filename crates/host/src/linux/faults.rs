//! Counting a guest's refaults, or estimating them where the kernel does not.

use std::fs;

use ebb_cgroup::parse::{self, Workingset};
use ebb_reclaim::Faults;

/// The kernel's counters for one guest.
#[derive(Clone, Copy, Default)]
pub(crate) struct Counters {
    pub major_faults: u64,
    /// This is `None` for a guest without a cgroup of its own.
    pub workingset: Option<Workingset>,
    /// See [`swapped_in_from_memory`].
    pub fast_swap_ins: u64,
}

impl Counters {
    /// Parses the `memory.stat` of the guest's cgroup. If the guest has no cgroup of its own,
    /// `stat` is empty and the process's major faults are used.
    pub fn parse(stat: &str, process_major_faults: u64) -> Self {
        Self {
            // Only the cgroup counts the faults that KVM serves in a kernel thread.
            major_faults: parse::keyed(stat, "pgmajfault").unwrap_or(process_major_faults),
            workingset: parse::workingset(stat),
            fast_swap_ins: swapped_in_from_memory(stat),
        }
    }
}

/// Counts the pages in `memory.stat` or `/proc/vmstat` that were swapped in from zswap or were all
/// zeros. Each of those is a major fault, although no device is read.
fn swapped_in_from_memory(counters: &str) -> u64 {
    ["zswpin", "swpin_zero"].iter().filter_map(|key| parse::keyed(counters, key)).sum()
}

/// Counts a guest's refaults from its cgroup, or estimates them where it has none.
#[derive(Default)]
pub(crate) struct FaultCounter {
    /// Whether the kernel counts only recent refaults. Major faults then stand in for the others.
    is_undercounted: bool,
    total: Faults,
    last: Option<Counters>,
    /// The host's refaults at the last estimate.
    host_workingset: Workingset,
    /// The host's fast swap-ins at the last estimate.
    host_fast_swap_ins: u64,
}

impl FaultCounter {
    pub fn new(is_undercounted: bool) -> Self {
        Self { is_undercounted, ..Self::default() }
    }

    /// Adds the counters' increase since the last call, and returns the totals.
    pub fn update(&mut self, counters: &Counters) -> Faults {
        let Some(last) = self.last.replace(*counters) else { return self.total };
        let major = counters.major_faults.saturating_sub(last.major_faults);
        let (new_counts, fast) = match (last.workingset, counters.workingset) {
            (Some(old), Some(new)) => {
                (increase(old, new), counters.fast_swap_ins.saturating_sub(last.fast_swap_ins))
            }
            (None, None) if major > 0 => self.estimate(major),
            (None, None) => Default::default(),
            // The process has moved to or from a cgroup of its own.
            _ => return self.total,
        };
        self.total.major += major.saturating_sub(fast);
        self.total.refaults +=
            if self.is_undercounted { new_counts.refaults.max(major) } else { new_counts.refaults };
        self.total.activations += new_counts.activations;
        self.total.restores += new_counts.restores;
        self.total
    }

    /// Estimates the refaults and fast swap-ins among `major` major faults, for a guest without a
    /// cgroup of its own. Each fault is taken to be a refault, and the shares of activations,
    /// restores and fast swap-ins are taken from the host as a whole.
    fn estimate(&mut self, major: u64) -> (Workingset, u64) {
        let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
        let Some(now) = parse::workingset(&counters) else {
            return (Workingset { refaults: major, activations: major, restores: major }, 0);
        };
        let fast_swap_ins = swapped_in_from_memory(&counters);
        let host = increase(self.host_workingset, now);
        let fast = fast_swap_ins.saturating_sub(self.host_fast_swap_ins);
        self.host_workingset = now;
        self.host_fast_swap_ins = fast_swap_ins;
        // A first fault on a file is major too, so the estimate is capped at the host's refaults.
        let refaults = major.min(host.refaults);
        let part = |count: u64| count.saturating_mul(refaults) / host.refaults.max(1);
        let counts = Workingset {
            refaults,
            activations: part(host.activations),
            restores: part(host.restores),
        };
        (counts, fast.saturating_mul(major) / host.refaults.max(major))
    }
}

fn increase(old: Workingset, new: Workingset) -> Workingset {
    Workingset {
        refaults: new.refaults.saturating_sub(old.refaults),
        activations: new.activations.saturating_sub(old.activations),
        restores: new.restores.saturating_sub(old.restores),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the total refaults and major faults after the counters have risen by these amounts.
    fn after(
        is_undercounted: bool,
        major_faults: u64,
        refaults: u64,
        fast_swap_ins: u64,
    ) -> (u64, u64) {
        let mut counter = FaultCounter::new(is_undercounted);
        counter
            .update(&Counters { workingset: Some(Workingset::default()), ..Counters::default() });
        let workingset = Some(Workingset { refaults, ..Workingset::default() });
        let total = counter.update(&Counters { major_faults, workingset, fast_swap_ins });
        (total.refaults, total.major)
    }

    #[test]
    fn a_zswap_hit_is_a_refault_but_no_wait_for_a_device() {
        assert_eq!(swapped_in_from_memory("zswpin 70\nzswpout 9\nswpin_zero 20\n"), 90);
        assert_eq!(
            [after(false, 100, 100, 90), after(false, 100, 800, 800)],
            [(100, 10), (800, 0)]
        );
    }

    #[test]
    fn major_faults_stand_in_for_refaults_only_where_the_kernel_leaves_some_out() {
        assert_eq!(
            [true, false].map(|is_undercounted| after(is_undercounted, 100, 3, 0).0),
            [100, 3]
        );
    }
}
