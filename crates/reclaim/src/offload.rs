//! Finds a guest's working set by moving a little of it to swap at a time, until pages start to refault.

use std::time::Duration;

use crate::cooldown::CooldownLength;
use crate::signals::Rates;
use crate::tuning::*;
use crate::{Action, HostState, Observation, Plan, Reason};

#[derive(Debug, Default)]
pub(crate) struct Offload {
    state: State,
    cooldown_length: CooldownLength,
    last_step_at: Duration,
    /// What the guest held when a probe last reached its working set, or 0 if none has.
    working_set_floor: u64,
    /// The back-offs since then that got only a short cooldown.
    first_pass_tries: u32,
    /// The obstacle that was last reported, so that it is reported only once.
    reported_obstacle: Option<Reason>,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Idle,
    Probing(Probe),
    CoolingDown {
        until: Duration,
    },
}

/// A series of steps with no back-off between them.
#[derive(Clone, Copy, Debug)]
struct Probe {
    initial_held: u64,
    /// What the guest held before the last step.
    held: u64,
    step: u64,
    /// Whether the last step has freed anything.
    has_freed: bool,
    /// The steps in a row, before that one, that freed nothing.
    empty_steps: u32,
}

impl Offload {
    pub fn is_probing(&self) -> bool {
        matches!(self.state, State::Probing(_))
    }

    pub fn is_cooling_down(&self) -> bool {
        matches!(self.state, State::CoolingDown { .. })
    }

    /// Whether it is cooling down, and has found the guest's working set.
    pub fn is_at_working_set(&self) -> bool {
        self.working_set_floor > 0 && self.is_cooling_down()
    }

    /// Whether refaults at this time may be the answer to a step.
    pub fn has_stepped_recently(&self, now: Duration) -> bool {
        now < self.last_step_at + SETTLE_TIME
    }

    /// Takes in a new observation. CoolingDown → Idle, once the time is up.
    pub fn observe(&mut self, now: Duration, observation: &Observation) {
        match &mut self.state {
            State::Probing(probe) => probe.has_freed |= observation.offloaded > 0,
            State::CoolingDown { until } if now >= *until => self.state = State::Idle,
            _ => {}
        }
    }

    /// Probing → Idle, to make way for another action.
    pub fn interrupt(&mut self) {
        if self.is_probing() {
            self.state = State::Idle;
        }
    }

    /// Probing → CoolingDown, because pages are refaulting.
    pub fn back_off(&mut self, now: Duration, observation: &Observation, host: &HostState) {
        let State::Probing(probe) = self.state else {
            // No recent step explains the harm, so the guest has come to need what was offloaded earlier.
            if !self.has_stepped_recently(now) && observation.swapped > DEAD_BAND {
                self.cool_down(now + MIN_COOLDOWN);
            }
            return;
        };
        let has_gained = probe.held + probe.initial_held / 16 < probe.initial_held;
        if !has_gained && self.is_first_pass(probe.held, host) {
            self.first_pass_tries += 1;
            return self.cool_down(now + SETTLE_TIME);
        }
        if has_gained {
            self.cooldown_length.reset();
        }
        (self.working_set_floor, self.first_pass_tries) = (probe.held, 0);
        self.give_up(now);
    }

    /// Returns whether something rules offloading out, and reports that once. It ends a probe.
    pub fn is_blocked(
        &mut self,
        observation: &Observation,
        host: &HostState,
        plan: &mut Plan,
    ) -> bool {
        let obstacle = match host.offload_obstacle(observation) {
            // Reclaim from a cgroup cannot be told to leave its page cache alone.
            None if observation.shared_cache > 0 && host.ceiling.is_none() => {
                Some(Reason::SharedCache)
            }
            None if observation.held < observation.floor() + MIN_STEP => {
                Some(if observation.minimum > 0 { Reason::Minimum } else { Reason::Done })
            }
            obstacle => obstacle,
        };
        if let Some(reason) = obstacle {
            self.interrupt();
            if self.reported_obstacle != obstacle {
                plan.decide(Action::Hold, reason, observation.held);
            }
        }
        // A guest that hovers at its minimum is not reported each time that it gets there.
        if obstacle.is_some() || observation.held > observation.floor() + DEAD_BAND {
            self.reported_obstacle = obstacle;
        }
        obstacle.is_some()
    }

    /// Idle → Probing, or the next step of a probe. Call this only for a guest that is not being harmed.
    pub fn step(
        &mut self,
        now: Duration,
        observation: &Observation,
        rates: &Rates,
        host: &HostState,
        plan: &mut Plan,
    ) {
        if self.is_cooling_down() || self.is_blocked(observation, host, plan) {
            return;
        }
        let held = observation.held;
        let min_step = MIN_STEP.max(held / MIN_STEP_DIVISOR);
        let max_step = min_step
            .max(held / if host.ceiling.is_some() { TIGHT_STEP_DIVISOR } else { STEP_DIVISOR });
        let first =
            |step| Probe { initial_held: held, held, step, has_freed: false, empty_steps: 0 };
        let probe = match (self.state, rates.should_slow_down(held)) {
            (State::Probing(_), _) if now < self.last_step_at + WINDOW => {
                return;
            }
            (State::Probing(last), true) if last.step <= min_step + min_step / 4 => {
                plan.decide(Action::Hold, Reason::Refaults, held);
                return self.back_off(now, observation, host);
            }
            (State::Probing(last), true) => {
                let step = min_step.max(last.step / 2);
                plan.decide(Action::Slow, Reason::Refaults, step);
                Probe { held, step, has_freed: false, ..last }
            }
            (State::Probing(last), false) => {
                let empty_steps =
                    if last.has_freed || host.is_dry_run { 0 } else { last.empty_steps + 1 };
                if empty_steps == MAX_EMPTY_STEPS {
                    plan.decide(Action::Hold, Reason::Done, held);
                    return self.give_up(now);
                }
                Probe {
                    held,
                    step: max_step.min(last.step * 2),
                    has_freed: false,
                    empty_steps,
                    ..last
                }
            }
            (_, true) => return,
            (_, false) if self.is_first_pass(held, host) => {
                first(min_step.max(held / STEP_DIVISOR))
            }
            (_, false) => first(min_step),
        };
        plan.offload = probe.step.min(held - observation.floor()).min(host.swap.room());
        plan.decide(Action::Offload, Reason::Idle, plan.offload);
        (self.state, self.last_step_at) = (State::Probing(probe), now);
    }

    /// Whether the guest has memory that the kernel has yet to scan, so that hot pages may be evicted first.
    fn is_first_pass(&self, held: u64, host: &HostState) -> bool {
        let tries = if host.has_mglru { FIRST_PASS_TRIES_WITH_MGLRU } else { FIRST_PASS_TRIES };
        held > self.working_set_floor + self.working_set_floor / 8 && self.first_pass_tries < tries
    }

    /// Any state → CoolingDown, for longer than the last time.
    fn give_up(&mut self, now: Duration) {
        let length = self.cooldown_length.next();
        self.cool_down(now + length);
    }

    fn cool_down(&mut self, until: Duration) {
        let until =
            if let State::CoolingDown { until: old } = self.state { old.max(until) } else { until };
        self.state = State::CoolingDown { until };
    }
}
