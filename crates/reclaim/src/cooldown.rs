//! Exponential back-off.

use std::time::Duration;

use crate::tuning::{MAX_COOLDOWN, MIN_COOLDOWN};

/// The length of an action's cooldowns, which doubles each time until it is reset.
#[derive(Debug, Default)]
pub(crate) struct CooldownLength(Duration);

impl CooldownLength {
    pub fn next(&mut self) -> Duration {
        self.0 = (self.0 * 2).clamp(MIN_COOLDOWN, MAX_COOLDOWN);
        self.0
    }

    pub fn reset(&mut self) {
        self.0 = Duration::ZERO;
    }
}
