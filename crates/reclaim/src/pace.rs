//! How often a guest that has nothing going on is polled. Each poll wakes its VMM and its kernel.

use std::time::Duration;

use crate::tuning::*;

#[derive(Debug, Default)]
pub(crate) struct Pace {
    /// Since when the guest has slept, with nothing decided and no poll brought forward.
    calm_since: Duration,
    due: Duration,
}

impl Pace {
    /// Stretches `period` for a guest that has been calm for a while.
    pub fn next_poll(&mut self, now: Duration, period: Duration, is_calm: bool) -> Duration {
        if !is_calm || period < IDLE_POLL_PERIOD || now + BUSY_POLL_PERIOD < self.due {
            self.calm_since = now;
        }
        let calm = now - self.calm_since;
        let period = if calm < CALM_DELAY { period } else { calm.min(CALM_POLL_PERIOD) };
        self.due = now + period;
        period
    }
}
