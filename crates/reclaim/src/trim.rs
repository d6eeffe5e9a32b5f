//! When a guest is trimmed, and when a trim ends. `inflation` has the steps in between.

use std::time::Duration;

use crate::cooldown::CooldownLength;
use crate::inflation::{Inflation, Progress, reclaimable};
use crate::signals::Rates;
use crate::tuning::*;
use crate::{Action, Balloon, HostState, Observation, Plan, Reason};

#[derive(Debug, Default)]
pub(crate) struct Trim {
    state: State,
    /// No trim starts before this, not even under a tight budget.
    blocked_until: Duration,
    /// No trim starts before this, unless the guest is over its ceiling.
    cooldown_until: Duration,
    cooldown_length: CooldownLength,
    /// Disk reads before this are attributed to the last trim.
    reads_count_until: Duration,
    last_read_at: Duration,
    /// The cache that the last trim left, which must be tmpfs or locked.
    unevictable_cache: u64,
    /// The last trim took cache that the guest then read again.
    pub is_cache_in_use: bool,
    /// How far the last trim's balloon fell short of its target.
    pub shortfall: u64,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Idle,
    Inflated(Inflation),
}

/// What a step means for the rest of the policy.
#[derive(Default)]
pub(crate) struct Outcome {
    /// A trim is in progress, or waits only for fresh statistics.
    pub is_active: bool,
    /// The guest is reading again what a trim took.
    pub has_backed_off: bool,
}

impl Trim {
    fn inflation(&self) -> Option<&Inflation> {
        match &self.state {
            State::Idle => None,
            State::Inflated(inflation) => Some(inflation),
        }
    }

    pub fn lease(&self) -> u64 {
        self.inflation().map_or(0, |inflation| inflation.lease)
    }

    /// What the trim in progress has taken from the guest.
    pub fn taken(&self, observation: &Observation) -> u64 {
        self.inflation().map_or(0, |inflation| inflation.taken(observation))
    }

    /// What a trim could take from the guest now.
    pub fn reclaimable(&self, now: Duration, observation: &Observation) -> u64 {
        let balloon = observation.live_balloon().filter(|_| now >= self.blocked_until);
        balloon.map_or(0, |balloon| reclaimable(observation, &balloon, self.unevictable_cache))
    }

    pub fn causes_distress(&self, observation: &Observation) -> bool {
        let both = self.inflation().zip(observation.balloon);
        both.is_some_and(|(inflation, balloon)| inflation.causes_distress(observation, &balloon))
    }

    /// `is_settled` is whether the guest has neither grown nor been harmed for a while.
    pub fn step(
        &mut self,
        now: Duration,
        observation: &Observation,
        rates: &Rates,
        host: &HostState,
        is_settled: bool,
        plan: &mut Plan,
    ) -> Outcome {
        let Some(balloon) = observation.live_balloon() else {
            self.abort(now, Reason::Unresponsive, plan);
            return Outcome::default();
        };
        let is_reading = rates.reads > IDLE_READ_RATE;
        if is_reading {
            self.last_read_at = now;
        }
        let is_needed = host
            .ceiling
            .is_some_and(|ceiling| observation.held + self.taken(observation) > ceiling);
        let has_backed_off = is_reading
            && !is_needed
            && (self.inflation().is_some() || now < self.reads_count_until);
        if has_backed_off {
            self.back_off_for_reads(now, observation, plan);
        }

        self.unevictable_cache = self.unevictable_cache.min(balloon.cache());
        let is_active = if self.inflation().is_some() {
            self.advance(now, observation, &balloon, host, is_reading, plan);
            self.inflation().is_some()
        } else {
            self.start_if_due(
                now,
                observation,
                &balloon,
                host.excess(observation),
                is_settled,
                plan,
            )
        };
        Outcome { is_active, has_backed_off }
    }

    /// Idle → Inflated. Returns whether a trim is due.
    fn start_if_due(
        &mut self,
        now: Duration,
        observation: &Observation,
        balloon: &Balloon,
        excess: u64,
        is_settled: bool,
        plan: &mut Plan,
    ) -> bool {
        if reclaimable(observation, balloon, self.unevictable_cache)
            < MIN_TRIM.max(observation.size / TRIM_DIVISOR)
        {
            self.shortfall = 0;
            return false;
        }
        let is_idle = is_settled && now >= self.cooldown_until.max(self.last_read_at + SETTLE_TIME);
        let is_due = now >= self.blocked_until && (is_idle || excess > 0);
        if is_due && balloon.stats.age() <= WINDOW {
            let mut inflation = Inflation::new(now, observation, balloon);
            decide_trim(plan, excess, inflation.grow(now, observation, balloon, excess));
            (self.state, self.shortfall) = (State::Inflated(inflation), 0);
        }
        is_due
    }

    /// Takes the next step of a trim in progress, or ends it.
    fn advance(
        &mut self,
        now: Duration,
        observation: &Observation,
        balloon: &Balloon,
        host: &HostState,
        is_reading: bool,
        plan: &mut Plan,
    ) {
        let State::Inflated(inflation) = &mut self.state else { return };
        if host.is_dry_run {
            // Nothing more can be learnt from a balloon that was never inflated.
            (self.state, self.blocked_until) = (State::Idle, now + TRIM_COOLDOWN);
            return;
        }
        let excess = host.excess(observation);
        let spare = host
            .ceiling
            .filter(|_| is_reading)
            .and_then(|ceiling| ceiling.checked_sub(observation.held));
        match (inflation.progress(now, balloon, excess > 0), spare) {
            (Progress::Stalled(shortfall), _) => {
                self.shortfall = shortfall;
                self.abort(now, Reason::NoProgress, plan);
            }
            (Progress::Inflating, _) | (Progress::Settling, None) | (_, Some(..DEAD_BAND)) => {}
            // The cache is in use, so the guest gets back whatever its ceiling allows.
            (_, Some(spare)) => {
                // A balloon holds whole pages, and one that is short of its target counts as distress.
                let spare = spare / MIN_STEP * MIN_STEP;
                inflation.lease = inflation.lease.saturating_sub(spare);
                plan.decide(Action::Release, Reason::DiskReads, spare);
                if inflation.lease == 0 {
                    self.state = State::Idle;
                }
            }
            (Progress::Settled, None) => {
                if reclaimable(observation, balloon, self.unevictable_cache) >= MIN_TRIM_STEP {
                    decide_trim(plan, excess, inflation.grow(now, observation, balloon, excess));
                } else if excess == 0 {
                    self.finish(now, observation, balloon, plan);
                }
            }
        }
    }

    /// Inflated → Idle, with nothing left to take.
    fn finish(
        &mut self,
        now: Duration,
        observation: &Observation,
        balloon: &Balloon,
        plan: &mut Plan,
    ) {
        if self.taken(observation) >= MIN_TRIM / 2 {
            // A guest that read its files again after the trim before keeps its longer cooldown.
            if !std::mem::take(&mut self.is_cache_in_use) {
                self.cooldown_length.reset();
            }
            self.cooldown_until = self.cooldown_until.max(now + TRIM_COOLDOWN);
        } else {
            self.lengthen_cooldown(now);
        }
        (self.unevictable_cache, self.reads_count_until) = (balloon.cache(), now + TRIM_COOLDOWN);
        self.release(Reason::Done, plan);
    }

    /// Inflated → Idle, because the guest is harmed or its balloon does not follow. The lease goes to 0 at once,
    /// whatever the balloon still holds.
    pub fn abort(&mut self, now: Duration, reason: Reason, plan: &mut Plan) {
        if self.inflation().is_some() {
            self.release(reason, plan);
            self.blocked_until = now + TRIM_COOLDOWN;
            if matches!(reason, Reason::Distress | Reason::NoProgress) {
                self.lengthen_cooldown(now);
            }
        }
    }

    /// Either state → Idle, because the guest needs the cache that a trim took.
    fn back_off_for_reads(&mut self, now: Duration, observation: &Observation, plan: &mut Plan) {
        plan.decide(Action::BackOff, Reason::DiskReads, observation.held);
        self.release(Reason::DiskReads, plan);
        (self.reads_count_until, self.is_cache_in_use) = (now, true);
        self.lengthen_cooldown(now);
    }

    fn release(&mut self, reason: Reason, plan: &mut Plan) {
        if let State::Inflated(inflation) = std::mem::take(&mut self.state) {
            plan.decide(Action::Release, reason, inflation.lease);
        }
    }

    fn lengthen_cooldown(&mut self, now: Duration) {
        self.cooldown_until = self.cooldown_until.max(now + self.cooldown_length.next());
    }
}

fn decide_trim(plan: &mut Plan, excess: u64, amount: u64) {
    plan.decide(Action::Trim, if excess > 0 { Reason::Budget } else { Reason::Idle }, amount);
}
