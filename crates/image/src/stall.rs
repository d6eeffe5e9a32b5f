//! Telling a pull that has stalled from one that is only slow.

use std::time::{Duration, Instant};

use anyhow::ensure;

/// A stalled pull must be given up within a minute. This timeout leaves a margin for a busy host.
const STALL_TIMEOUT: Duration = Duration::from_secs(50);
/// The most that one interval between checks counts for. A longer one means that ebb was stopped,
/// as by Ctrl-Z, which is not the registry's fault.
const MAX_GAP: Duration = Duration::from_secs(5);
/// The least reading that counts as progress. skopeo reads a few bytes, such as keep-alives, even
/// while it only waits.
const MIN_READ_BYTES: u64 = 4096;

/// The error of a pull that has stalled.
#[derive(Debug, thiserror::Error)]
#[error(
    "the registry has stalled: the pull made no progress for {} s; check the network and the registry, and try again",
    STALL_TIMEOUT.as_secs()
)]
pub struct Stalled;

/// What skopeo has done so far.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// The size of the files in skopeo's download folder.
    pub saved: u64,
    /// The bytes that skopeo has read. Only this count shows progress on a manifest or a config,
    /// which skopeo holds in memory.
    pub read: u64,
}

pub struct StallTimer {
    last_check: Instant,
    at_last_progress: Counts,
    waited: Duration,
}

impl StallTimer {
    pub fn new(now: Instant) -> Self {
        Self { last_check: now, at_last_progress: Counts::default(), waited: Duration::ZERO }
    }

    /// Fails once there has been no progress for too long.
    pub fn check(&mut self, now: Instant, counts: Counts) -> anyhow::Result<()> {
        self.waited += (now - self.last_check).min(MAX_GAP);
        self.last_check = now;
        let before = self.at_last_progress;
        if counts.saved > before.saved || counts.read >= before.read + MIN_READ_BYTES {
            self.at_last_progress = counts;
            self.waited = Duration::ZERO;
        }
        ensure!(self.waited < STALL_TIMEOUT, Stalled);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The second at which a pull is given up, if that is within ten minutes.
    fn given_up_at(counts: fn(u64) -> Counts) -> Option<u64> {
        let start = Instant::now();
        let mut timer = StallTimer::new(start);
        (0..600).find(|&at| timer.check(start + Duration::from_secs(at), counts(at)).is_err())
    }

    #[test]
    fn a_saved_byte_or_steady_reading_is_progress_and_keep_alives_are_not() {
        assert_eq!(given_up_at(|at| Counts { saved: at / 40, read: 0 }), None);
        assert_eq!(given_up_at(|at| Counts { saved: 0, read: at * 100 }), None);
        assert_eq!(given_up_at(|at| Counts { saved: at.min(100), read: at * 10 }), Some(150));
    }

    #[test]
    fn the_time_for_which_ebb_was_stopped_is_no_stall() {
        let start = Instant::now();
        let an_hour_later = start + Duration::from_secs(3600);
        assert!(StallTimer::new(start).check(an_hour_later, Counts::default()).is_ok());
    }
}
