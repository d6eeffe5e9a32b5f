//! The memory statistics that the driver sends to the host.

use crate::{Counts, PAGE_SIZE};

/// A memory statistic, numbered as on the wire. Amounts of memory are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Statistic {
    /// Memory swapped in so far.
    SwappedIn = 0,
    /// Memory swapped out so far.
    SwappedOut = 1,
    /// Page faults that needed I/O.
    MajorFaults = 2,
    /// Page faults that needed no I/O.
    MinorFaults = 3,
    /// Memory that is not used for anything. The allocator's count is sent unless this is set.
    Free = 4,
    /// All memory. The allocator's count is sent unless this is set.
    Total = 5,
    /// Memory that could be used without swapping. Free memory is sent unless this is set.
    Available = 6,
    /// Caches that could be dropped without I/O.
    Caches = 7,
    /// Huge page allocations that succeeded.
    HugePageAllocations = 8,
    /// Huge page allocations that failed.
    HugePageFailures = 9,
    /// Tasks killed for lack of memory.
    OomKills = 10,
    /// Allocations that stalled to reclaim memory.
    AllocationStalls = 11,
    /// Memory scanned by background reclaim.
    BackgroundScanned = 12,
    /// Memory scanned by allocating tasks.
    DirectScanned = 13,
    /// Memory reclaimed in the background.
    BackgroundReclaimed = 14,
    /// Memory reclaimed by allocating tasks.
    DirectReclaimed = 15,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Statistics([Option<u64>; 16]);

impl Statistics {
    pub fn set(&mut self, statistic: Statistic, value: u64) {
        self.0[statistic as usize] = Some(value);
    }

    /// Each known statistic in its wire format: a 16-bit tag and a 64-bit value.
    pub fn records(mut self, counts: Counts) -> impl Iterator<Item = [u8; 10]> {
        let free = counts.free + counts.reporting;
        let own = [
            (Statistic::Free, free),
            (Statistic::Available, free),
            (Statistic::Total, counts.total),
        ];
        for (statistic, pages) in own {
            self.0[statistic as usize].get_or_insert(u64::from(pages) * PAGE_SIZE as u64);
        }
        (0u16..).zip(self.0).filter_map(|(tag, value)| {
            let mut record = [0; 10];
            record[..2].copy_from_slice(&tag.to_le_bytes());
            record[2..].copy_from_slice(&value?.to_le_bytes());
            Some(record)
        })
    }
}
