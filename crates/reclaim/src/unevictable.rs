//! Finds out that a guest's memory cannot be offloaded, as when it is locked, by seeing that attempts free nothing.

use std::time::Duration;

use crate::cooldown::CooldownLength;
use crate::tuning::{DEAD_BAND, OFFLOAD_STALL_TIMEOUT};
use crate::{Action, Observation, Plan, Reason};

#[derive(Debug, Default)]
pub(crate) struct Unevictable {
    /// What is taken to be unevictable.
    pub bytes: u64,
    /// When that is forgotten, so that it is tried again.
    expires: Duration,
    cooldown_length: CooldownLength,
    /// Since when offloading the guest to its ceiling has freed nothing.
    stalled_since: Option<Duration>,
}

impl Unevictable {
    /// `excess` is how much the plan offloads to meet the guest's ceiling.
    pub fn step(&mut self, now: Duration, observation: &Observation, excess: u64, plan: &mut Plan) {
        self.bytes = if now < self.expires { self.bytes.min(observation.held) } else { 0 };
        if excess < DEAD_BAND || observation.offloaded > 0 {
            self.stalled_since = None;
        } else if now >= *self.stalled_since.get_or_insert(now) + OFFLOAD_STALL_TIMEOUT {
            plan.decide(Action::Hold, Reason::Done, observation.held);
            (self.bytes, self.stalled_since) = (observation.held, None);
            self.expires = now + self.cooldown_length.next();
        }
    }
}
