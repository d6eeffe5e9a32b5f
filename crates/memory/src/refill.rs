//! When to check whether the guest has refilled its split blocks.
//!
//! A guest does not say when it reuses a page that it has reported or deflated, so the VMM has to
//! look. It looks only after the process has taken page faults, which keeps an idle guest cheap.

use procfs::FromRead;
use procfs::process::Stat;

use crate::millis::Millis;

/// How often the count of page faults is read, while huge pages are forbidden anywhere.
const CHECK_PERIOD: Millis = 4000;
/// That period doubles this many times while the guest takes no faults, so an idle VMM seldom wakes.
const MAX_DOUBLINGS: u32 = 4;
/// Fewer page faults than this are not worth a scan.
const MIN_FAULTS: u64 = 64;

#[derive(Default)]
pub(crate) struct RefillTimer {
    due: Option<Millis>,
    /// The process's page faults at the last scan.
    faults: u64,
    /// How often the period has doubled.
    doublings: u32,
}

impl RefillTimer {
    pub fn next_due(&self) -> Option<Millis> {
        self.due
    }

    /// Starts the timer at its shortest period, unless it is due sooner.
    pub fn start(&mut self, now: Millis) {
        self.doublings = 0;
        self.due = Some(self.due.unwrap_or(Millis::MAX).min(now + CHECK_PERIOD));
    }

    pub fn stop(&mut self) {
        self.due = None;
    }

    /// Returns whether to scan the split blocks now. `blocks` is how many there are. Each one
    /// delays the next scan by a millisecond, which bounds the share of a CPU that the scans of a
    /// large guest take.
    pub fn poll(&mut self, now: Millis, blocks: usize) -> bool {
        if self.due.is_none_or(|due| now < due) {
            return false;
        }
        let has_faulted = self.has_faulted();
        self.doublings = if has_faulted { 0 } else { MAX_DOUBLINGS.min(self.doublings + 1) };
        self.due = Some(now + (CHECK_PERIOD << self.doublings) + blocks as Millis);
        has_faulted
    }

    fn has_faulted(&mut self) -> bool {
        let Ok(stat) = Stat::from_file("/proc/self/stat") else { return true };
        let faults = stat.minflt + stat.majflt;
        let has_faulted = faults >= self.faults + MIN_FAULTS;
        if has_faulted {
            self.faults = faults;
        }
        has_faulted
    }
}
