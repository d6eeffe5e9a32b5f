use std::time::Duration;

use crate::tuning::{FIRST_COOLDOWN, LAST_COOLDOWN};

/// A rest that grows each time that it is needed, until something is gained.
#[derive(Debug, Default)]
pub(crate) struct Cooldown {
    until: Duration,
    last: Duration,
}

impl Cooldown {
    pub fn is_over(&self, now: Duration) -> bool {
        now >= self.until
    }

    /// Rests at least this long, and holds nothing against the guest.
    pub fn pause(&mut self, now: Duration, time: Duration) {
        self.until = self.until.max(now + time);
    }

    pub fn escalate(&mut self, now: Duration) {
        self.last = (self.last * 2).clamp(FIRST_COOLDOWN, LAST_COOLDOWN);
        self.pause(now, self.last);
    }

    pub fn forgive(&mut self) {
        self.last = Duration::ZERO;
    }
}
