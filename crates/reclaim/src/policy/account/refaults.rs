//! A guest's recent refaults from the host's swap, and the time that it has stalled on them.

use std::time::Duration;

use crate::tuning::*;

/// Sums that halve in each [`HALF_LIFE`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RecentRefaults {
    /// The bytes that have refaulted.
    pub bytes: f64,
    /// The part of `bytes` that the kernel has activated, because it belongs to a working set.
    pub activated_bytes: f64,
    /// The time that the guest has stalled.
    pub stall_seconds: f64,
}

impl RecentRefaults {
    pub fn scale(&mut self, factor: f64) {
        self.bytes *= factor;
        self.activated_bytes *= factor;
        self.stall_seconds *= factor;
    }

    /// The recent stall time as a fraction of what [`STALL_LIMIT`] allows in one [`HALF_LIFE`].
    pub fn stall_fraction(&self) -> f64 {
        self.stall_seconds / (STALL_LIMIT * HALF_LIFE.as_secs_f64())
    }
}

/// The refaults and the stall time since `start`, from which rates are calculated.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct RateWindow {
    pub start: Duration,
    pub pages: u64,
    pub stall: Duration,
}

impl RateWindow {
    pub fn starting_at(start: Duration) -> Self {
        Self { start, ..Self::default() }
    }

    /// Whether the guest has stalled for more than [`STALL_LIMIT`] of the window. A window that has
    /// only just started counts at its full length.
    pub fn exceeds_stall_limit(&self, now: Duration) -> bool {
        self.stall > (now - self.start).max(SETTLE_TIME).mul_f64(STALL_LIMIT)
    }
}
