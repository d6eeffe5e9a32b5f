//! Notices when a guest starts to take its memory back from swap.
//!
//! The process's count of major faults would miss those that KVM serves in a kernel thread. So refaults are
//! measured as memory that has both left swap and become resident.

use procfs::FromRead;
use procfs::process::Status;

use crate::ledger::Millis;

const CHECK_PERIOD: Millis = 100;
/// An idle guest takes back what its timers and daemons use in the first moments after a page-out.
const SETTLE_TIME: Millis = 3000;
/// Refaults are a burst once they add up to this much.
const BURST_BYTES: u64 = 2 << 20;
/// This fraction of that sum is forgotten at each check.
const FADING_DIVISOR: u64 = 8;

/// This process's anonymous memory, in bytes.
#[derive(Clone, Copy)]
struct Sample {
    resident: u64,
    swapped: u64,
}

impl Sample {
    fn take() -> Option<Self> {
        let status = Status::from_file("/proc/self/status").ok()?;
        Some(Self { resident: status.rssanon? << 10, swapped: status.vmswap? << 10 })
    }
}

#[derive(Default)]
pub(crate) struct RefaultWatch {
    due: Option<Millis>,
    last: Option<Sample>,
    recent: u64,
}

impl RefaultWatch {
    pub fn next_due(&self) -> Option<Millis> {
        self.due
    }

    /// Starts afresh, once a guest that has just been paged out has settled.
    pub fn start_after_page_out(&mut self, now: Millis) {
        self.restart(now + SETTLE_TIME);
    }

    /// Forgets all that has happened before `due`.
    pub fn restart(&mut self, due: Millis) {
        *self = Self { due: Some(due), ..Self::default() };
    }

    pub fn stop(&mut self) {
        *self = Self::default();
    }

    /// Returns the size of a burst, if there has been one. The watch stops when too little is left in swap for that.
    pub fn poll(&mut self, now: Millis) -> Option<u64> {
        self.due.filter(|&due| now >= due)?;
        let Some(sample) = Sample::take().filter(|sample| sample.swapped >= BURST_BYTES) else {
            self.stop();
            return None;
        };
        self.due = Some(now + CHECK_PERIOD);
        self.add(sample)
    }

    fn add(&mut self, sample: Sample) -> Option<u64> {
        let last = self.last.replace(sample)?;
        let left_swap = last.swapped.saturating_sub(sample.swapped);
        self.recent -= self.recent / FADING_DIVISOR;
        self.recent += left_swap.min(sample.resident.saturating_sub(last.resident));
        (self.recent >= BURST_BYTES).then(|| std::mem::take(&mut self.recent))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first burst in 100 checks, between which so many KiB become resident and leave swap.
    fn first_burst(resident: u64, left_swap: u64) -> Option<u64> {
        let mut watch = RefaultWatch::default();
        (0..100).find_map(|check| {
            let swapped = (1 << 40) - ((check * left_swap) << 10);
            watch.add(Sample { resident: (check * resident) << 10, swapped })
        })
    }

    #[test]
    fn only_quick_refaults_are_a_burst() {
        assert_eq!(first_burst(4096, 3072), Some(3 << 20));
        assert!(first_burst(512, 512).is_some());
        assert_eq!(first_burst(128, 128), None, "a trickle");
        assert_eq!(first_burst(0, 4096), None, "swapped memory that the guest frees");
        assert_eq!(first_burst(4096, 0), None, "new memory");
    }
}
