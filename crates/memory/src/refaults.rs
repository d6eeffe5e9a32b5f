//! Notices when a guest starts to take its memory back from swap.
//!
//! The process's count of major faults would miss those that KVM serves in a kernel thread. So refaults are
//! measured as memory that has both left swap and become resident.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use procfs::FromRead;
use procfs::process::Status;

use crate::ledger::Millis;

/// How often the guest is checked while it is refaulting, and while it is not.
const BUSY_PERIOD: Millis = 100;
const QUIET_PERIOD: Millis = 250;
/// An idle guest takes back what its timers and daemons use in the first moments after a page-out.
const SETTLE_TIME: Millis = 3000;
/// A smaller change in the resident size is not worth a sample.
const NOTABLE_PAGES: u64 = 32;
/// Refaults are a burst once they add up to this much.
const BURST_BYTES: u64 = 2 << 20;
/// A job in a trimmed guest uses mostly new memory, and refaults little at a time. So once a paged-out guest has done
/// its housekeeping, this fraction of its growth counts as refaults.
const GROWTH_DIVISOR: u64 = 4;
/// A Linux guest reports and compacts its free memory for about this long after a trim, which can make a small burst.
const HOUSEKEEPING_TIME: Millis = 45_000;
/// Until then a burst counts only if it is twice the least size, or comes within this long of another.
const FOLLOW_UP_TIME: Millis = 3000;
/// This fraction of the refaults so far is forgotten at each check.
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

/// This process's resident pages. That costs a small part of what a [`Sample`] does.
fn resident_pages() -> Option<u64> {
    static STATM: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/statm").ok());
    let mut text = [0; 128];
    let length = STATM.as_ref()?.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..length]).ok()?.split(' ').nth(1)?.parse().ok()
}

#[derive(Default)]
pub(crate) struct RefaultWatch {
    /// [`resident_pages`] at the last sample.
    resident_pages: Option<u64>,
    due: Option<Millis>,
    last: Option<Sample>,
    recent: u64,
    last_burst: Option<Millis>,
    /// `None` unless the guest has been paged out whole.
    housekeeping_until: Option<Millis>,
}

impl RefaultWatch {
    pub fn next_due(&self) -> Option<Millis> {
        self.due
    }

    /// Starts afresh, once a guest that has just been paged out has settled.
    pub fn start_after_page_out(&mut self, now: Millis) {
        self.restart(now + SETTLE_TIME);
        self.housekeeping_until = Some(now + HOUSEKEEPING_TIME);
    }

    /// Forgets the refaults before `due`.
    pub fn restart(&mut self, due: Millis) {
        (self.due, self.resident_pages, self.last, self.recent) = (Some(due), None, None, 0);
    }

    pub fn stop(&mut self) {
        *self = Self::default();
    }

    /// Returns the size of a burst, if there has been one. The watch stops when too little is left in swap for that.
    pub fn poll(&mut self, now: Millis) -> Option<u64> {
        self.due.filter(|&due| now >= due)?;
        let pages = resident_pages();
        if pages
            .zip(self.resident_pages)
            .is_some_and(|(pages, before)| pages.abs_diff(before) < NOTABLE_PAGES)
        {
            (self.due, self.recent) = (Some(now + QUIET_PERIOD), self.recent / 2);
            return None;
        }
        self.resident_pages = pages;
        let Some(sample) = Sample::take().filter(|sample| sample.swapped >= BURST_BYTES) else {
            self.stop();
            return None;
        };
        self.due = Some(now + BUSY_PERIOD);
        self.add(now, sample).filter(|&burst| self.counts(now, burst))
    }

    fn counts(&mut self, now: Millis, burst: u64) -> bool {
        let previous = self.last_burst.replace(now);
        self.housekeeping_until.is_none_or(|until| now >= until)
            || burst >= 2 * BURST_BYTES
            || previous.is_some_and(|then| now < then + FOLLOW_UP_TIME)
    }

    fn add(&mut self, now: Millis, sample: Sample) -> Option<u64> {
        let last = self.last.replace(sample)?;
        let left_swap = last.swapped.saturating_sub(sample.swapped);
        self.recent -= self.recent / FADING_DIVISOR;
        let refaulted = left_swap.min(sample.resident.saturating_sub(last.resident));
        self.recent += refaulted;
        if self.housekeeping_until.is_some_and(|until| now >= until) {
            // A fall counts against it, since a guest may zero each page on its way into the balloon.
            let with_new = self.recent + (sample.resident - refaulted) / GROWTH_DIVISOR;
            self.recent = with_new.saturating_sub(last.resident / GROWTH_DIVISOR);
        }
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
            watch.add(0, Sample { resident: (check * resident) << 10, swapped })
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
    fn after_a_page_out_lasting_growth_is_a_burst_too() {
        let has_burst = |now, sizes: [u64; 6]| {
            let mut watch = RefaultWatch::default();
            watch.start_after_page_out(0);
            sizes.into_iter().any(|mib| {
                watch.add(now, Sample { resident: mib << 20, swapped: 1 << 30 }).is_some()
            })
        };
        assert!(has_burst(60_000, [8, 10, 14, 18, 18, 18]));
        assert!(!has_burst(10_000, [8, 10, 14, 18, 18, 18]));
        assert!(!has_burst(60_000, [8, 12, 8, 12, 8, 12]));
    }

    #[test]
    fn soon_after_a_page_out_a_small_burst_counts_only_if_it_follows_another() {
        let mut watch = RefaultWatch::default();
        watch.start_after_page_out(0);
        let bursts = [(0, 2), (10_000, 3), (11_000, 2), (20_000, 4), (60_000, 2)];
        assert_eq!(
            bursts.map(|(now, mib)| watch.counts(now, mib << 20)),
            [false, false, true, true, true]
        );
    }
}
