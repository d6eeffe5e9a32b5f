//! Exponential back-off for actions that have not paid off in a guest.

use std::time::Duration;

use strum::EnumCount;

use crate::Action;
use crate::tuning::*;

#[derive(Clone, Copy, Debug, Default)]
struct Cooldown {
    until: Duration,
    length: Duration,
}

/// A cooldown for each action. A guest makes no offer for an action that is cooling down.
#[derive(Debug, Default)]
pub(crate) struct Cooldowns([Cooldown; Action::COUNT]);

impl Cooldowns {
    pub fn blocks(&self, now: Duration, action: Action) -> bool {
        now < self.0[action as usize].until
    }

    /// Blocks an action that has failed for at least `least`. If it has failed again soon after its
    /// last cooldown, the new one is twice as long.
    pub fn back_off(&mut self, now: Duration, action: Action, least: Duration) {
        let last = &mut self.0[action as usize];
        let is_repeat = now < last.until + last.length + HALF_LIFE;
        let doubled = if is_repeat { 2 * last.length } else { Duration::ZERO };
        let length = doubled.max(least).clamp(SLICE, LONG_MEMORY);
        *last = Cooldown { until: now + length, length };
    }

    /// Blocks an action that has not failed, and so leaves the length of its back-off unchanged.
    pub fn block_until(&mut self, until: Duration, action: Action) {
        self.0[action as usize].until = until;
    }
}
