//! When a sleeping guest is paged out whole. The refaults that follow are expected, and do not count as harm.

use std::time::Duration;

use crate::cooldown::CooldownLength;
use crate::tuning::*;
use crate::{Action, Observation, Plan, Reason};

#[derive(Debug, Default)]
pub(crate) struct Park {
    state: State,
    /// The VMM's count at the last poll. It shows a park by anyone.
    paged_out: u64,
    /// What the guest held at the last poll.
    held: u64,
    /// What the guest is expected to hold once it has settled after a park.
    residue: u64,
    cooldown_until: Duration,
    cooldown_length: CooldownLength,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Unparked,
    Parked {
        since: Duration,
    },
    Waking {
        until: Duration,
    },
}

impl Park {
    pub fn new(observation: &Observation) -> Self {
        Self { paged_out: observation.paging.paged_out, ..Self::default() }
    }

    /// Whether the guest is parked, or is taking its memory back.
    pub fn expects_refaults(&self) -> bool {
        !matches!(self.state, State::Unparked)
    }

    /// What a parked guest has taken back is what its timers and daemons use, so offloading it would gain nothing.
    pub fn floor(&self, observation: &Observation) -> u64 {
        if matches!(self.state, State::Parked { .. }) {
            observation.held.min(PARKED_FLOOR)
        } else {
            0
        }
    }

    /// Whether it has a reason not to park the guest that offloading in steps does not have.
    pub fn declines(&self, now: Duration, observation: &Observation) -> bool {
        !observation.paging.is_available || observation.minimum > 0 || now < self.cooldown_until
    }

    pub fn observe(&mut self, now: Duration, observation: &Observation, is_awake: bool) {
        let Observation { held, paging, .. } = *observation;
        let moved = paging
            .paged_out
            .saturating_sub(std::mem::replace(&mut self.paged_out, paging.paged_out));
        let held_before = std::mem::replace(&mut self.held, held);
        let waking = State::Waking { until: now + WAKING_TIME };
        self.state = match self.state {
            _ if paging.woken_ago.is_some_and(|age| age < WAKING_TIME) => waking,
            _ if moved > 0 => {
                // What its timers and daemons use comes straight back.
                self.residue = held.min(held_before.saturating_sub(moved)) + MIN_PARK;
                State::Parked { since: now }
            }
            State::Parked { since } if now < since + SETTLE_TIME => self.state,
            State::Parked { since } if is_awake || held >= self.residue + MIN_PARK => {
                if now < since + SHORT_PARK {
                    self.cooldown_until = now + self.cooldown_length.next();
                } else {
                    self.cooldown_length.reset();
                }
                waking
            }
            State::Waking { until } if now >= until => State::Unparked,
            state => state,
        };
    }

    /// Unparked → Parked. Call this only for a guest that sleeps and can be offloaded.
    pub fn step(&mut self, now: Duration, observation: &Observation, plan: &mut Plan) {
        if !self.expects_refaults() && observation.held >= self.residue.max(MIN_HELD) + MIN_PARK {
            plan.page_out = true;
            plan.decide(Action::Park, Reason::Idle, observation.held);
            (self.state, self.residue) = (State::Parked { since: now }, observation.held);
        }
    }
}
