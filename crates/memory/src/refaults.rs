//! Notices when a guest starts to take its memory back from swap.
//!
//! The process's count of major faults would miss those that KVM serves in a kernel thread. So
//! refaults are measured as memory that has both left swap and become resident.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use procfs::FromRead;
use procfs::process::Status;

use crate::millis::Millis;

/// How often the guest is checked while it is refaulting, and while it is not.
const BUSY_PERIOD: Millis = 100;
const QUIET_PERIOD: Millis = 250;
/// Refaults are ignored for this long after a page-out, because even an idle guest then faults in
/// the pages that its timers and daemons use.
const SETTLE_TIME: Millis = 3000;
/// A smaller change in the resident size is not worth a sample.
const NOTABLE_PAGES: u64 = 32;
/// Refaults are a burst once they add up to this much.
const BURST_BYTES: u64 = 2 << 20;
/// A first burst causes a fetch of only its own size, since an idle guest's housekeeping can make
/// one. The factor doubles with each burst that follows another within [`FOLLOW_UP_TIME`], up to
/// this limit.
const MAX_FETCH_FACTOR: u64 = 16;
const FOLLOW_UP_TIME: Millis = 15_000;
/// The sum of recent refaults decays by one part in this many at each sample, so a slow trickle
/// never adds up to a burst.
const DECAY_DIVISOR: u64 = 8;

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

/// The number of this process's resident pages, which is much cheaper to read than a [`Sample`].
fn resident_pages() -> Option<u64> {
    static STATM: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/statm").ok());
    let mut text = [0; 128];
    let length = STATM.as_ref()?.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..length]).ok()?.split(' ').nth(1)?.parse().ok()
}

/// Samples the process's memory on a timer, and detects bursts of refaults.
#[derive(Default)]
pub(crate) struct RefaultWatch {
    /// [`resident_pages`] at the last sample.
    resident_pages: Option<u64>,
    /// When to check next, or `None` while the watch is stopped.
    due: Option<Millis>,
    last: Option<Sample>,
    /// The decaying sum of the refaults since the last burst, in bytes.
    recent: u64,
    /// The time of the last burst, and the factor by which its size was multiplied for the fetch.
    last_burst: Option<(Millis, u64)>,
}

impl RefaultWatch {
    pub fn next_due(&self) -> Option<Millis> {
        self.due
    }

    /// Restarts the watch for a guest that has just been paged out, after [`SETTLE_TIME`].
    pub fn start_after_page_out(&mut self, now: Millis) {
        self.restart(now + SETTLE_TIME);
    }

    /// Restarts the watch, with its first check at `due`. Refaults before then are not counted.
    pub fn restart(&mut self, due: Millis) {
        self.due = Some(due);
        self.resident_pages = None;
        self.last = None;
        self.recent = 0;
    }

    pub fn stop(&mut self) {
        *self = Self::default();
    }

    /// Does a check if one is due, and returns how many bytes to fetch if there has been a burst.
    /// The watch stops itself once too little is left in swap to make a burst.
    pub fn poll(&mut self, now: Millis) -> Option<u64> {
        if self.due.is_none_or(|due| now < due) {
            return None;
        }
        let pages = resident_pages();
        if pages
            .zip(self.resident_pages)
            .is_some_and(|(pages, before)| pages.abs_diff(before) < NOTABLE_PAGES)
        {
            self.due = Some(now + QUIET_PERIOD);
            self.recent /= 2;
            return None;
        }
        self.resident_pages = pages;
        let Some(sample) = Sample::take().filter(|sample| sample.swapped >= BURST_BYTES) else {
            self.stop();
            return None;
        };
        self.due = Some(now + BUSY_PERIOD);
        self.add(sample).map(|burst| burst * self.next_factor(now))
    }

    /// Records a burst, and returns the factor for its fetch.
    fn next_factor(&mut self, now: Millis) -> u64 {
        let recent = self.last_burst.filter(|&(then, _)| now < then + FOLLOW_UP_TIME);
        let factor = recent.map_or(1, |(_, factor)| MAX_FETCH_FACTOR.min(2 * factor));
        self.last_burst = Some((now, factor));
        factor
    }

    /// Adds the refaults since the last sample to the sum. Returns the sum, and resets it, if it
    /// has become a burst.
    fn add(&mut self, sample: Sample) -> Option<u64> {
        let last = self.last.replace(sample)?;
        let left_swap = last.swapped.saturating_sub(sample.swapped);
        self.recent -= self.recent / DECAY_DIVISOR;
        self.recent += left_swap.min(sample.resident.saturating_sub(last.resident));
        (self.recent >= BURST_BYTES).then(|| std::mem::take(&mut self.recent))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first burst in 100 samples. Between two samples, `resident` KiB become resident and
    /// `left_swap` KiB leave swap.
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

    #[test]
    fn the_fetch_factor_is_one_for_a_lone_burst_and_doubles_in_a_series() {
        let mut watch = RefaultWatch::default();
        let times = [0, 20_000, 20_100, 20_500, 22_000, 30_000, 35_000, 60_000];
        assert_eq!(times.map(|now| watch.next_factor(now)), [1, 1, 2, 4, 8, 16, 16, 1]);
    }
}
