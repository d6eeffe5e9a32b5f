//! When a guest is trimmed, and when a trim ends. `inflation` has the steps in between.

use std::time::Duration;

use crate::cooldown::CooldownLength;
use crate::inflation::{Inflation, Leftover, Progress, reclaimable};
use crate::refill::Refill;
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
    deflation: Option<Deflation>,
    leftover: Leftover,
    refill: Refill,
    /// The last trim took cache that the guest then read again.
    pub is_cache_in_use: bool,
    /// A trim brings a part of a parked guest back from swap, so there it must gain more.
    pub is_parked: bool,
    /// How far the last trim's balloon fell short of its target.
    pub shortfall: u64,
}

#[derive(Debug, Default)]
enum State {
    #[default]
    Idle,
    Inflated(Inflation),
    /// The guest's init has been asked to do it.
    Delegated {
        started: Duration,
        /// What the guest then had in memory and in swap.
        footprint: u64,
    },
}

/// The balloon's way down from the last trim.
#[derive(Clone, Copy, Debug)]
struct Deflation {
    /// What the balloon held before that trim.
    end: u64,
    /// What it held when it last made progress, and when that was.
    checkpoint: (u64, Duration),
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
            State::Idle | State::Delegated { .. } => None,
            State::Inflated(inflation) => Some(inflation),
        }
    }

    pub fn lease(&self) -> u64 {
        self.inflation().map_or(0, |inflation| inflation.lease)
    }

    /// What the balloon has yet to take in this step.
    pub fn outstanding(&self) -> u64 {
        self.inflation().map_or(0, |inflation| inflation.lease.saturating_sub(inflation.actual))
    }

    /// What the trim in progress has taken from the guest.
    pub fn taken(&self, observation: &Observation) -> u64 {
        match &self.state {
            State::Idle => 0,
            State::Inflated(inflation) => inflation.taken(observation),
            State::Delegated { footprint, .. } => {
                footprint.saturating_sub(observation.held + observation.swapped)
            }
        }
    }

    /// What a trim could take from the guest now.
    pub fn reclaimable(&self, now: Duration, observation: &Observation) -> u64 {
        let balloon = observation.live_balloon().filter(|_| now >= self.blocked_until);
        balloon.map_or(0, |balloon| reclaimable(observation, &balloon, self.leftover))
    }

    /// Whether the balloon is still on its way down from a trim. Deflating touches the guest's record of each page,
    /// which would bring those straight back from swap.
    pub fn is_deflating(&self, now: Duration, observation: &Observation) -> bool {
        self.deflation.zip(observation.balloon).is_some_and(|(deflation, balloon)| {
            balloon.actual > deflation.end && now < deflation.checkpoint.1 + SETTLE_TIME
        })
    }

    /// Notices if the host fills in what the last trim has returned.
    pub fn watch_gain(&mut self, observation: &Observation, is_awake: bool, plan: &mut Plan) {
        let balloon = observation.live_balloon().filter(|_| self.inflation().is_none());
        if balloon.is_some_and(|balloon| self.refill.observe(observation, &balloon, is_awake)) {
            plan.decide(Action::SkipTrim, Reason::Refilled, observation.held);
        }
    }

    pub fn causes_distress(&self, observation: &Observation) -> bool {
        let both = self.inflation().zip(observation.balloon);
        both.is_some_and(|(inflation, balloon)| inflation.causes_distress(observation, &balloon))
    }

    /// Inflated → Idle, if a wake has taken the lease away. What a woken guest reads is no verdict on the last trim.
    pub fn yield_to_wake(&mut self, now: Duration, observation: &Observation, plan: &mut Plan) {
        let Some(age) = observation.paging.woken_ago.filter(|_| observation.is_woken()) else {
            return;
        };
        self.reads_count_until = now;
        if self.inflation().is_some_and(|inflation| age <= now - inflation.started) {
            self.release(Reason::Woken, plan);
        }
    }

    /// `is_idle` is whether the guest sleeps, and has neither grown nor been harmed for a while.
    pub fn step(
        &mut self,
        now: Duration,
        observation: &Observation,
        rates: &Rates,
        host: &HostState,
        is_idle: bool,
        plan: &mut Plan,
    ) -> Outcome {
        let Some(balloon) = observation.live_balloon() else {
            self.abort(now, observation.balloon_obstacle.unwrap_or(Reason::Unresponsive), plan);
            return Outcome::default();
        };
        let is_reading = rates.reads > IDLE_DISK_RATE;
        let is_needed = host
            .ceiling
            .is_some_and(|ceiling| observation.held + self.taken(observation) > ceiling);
        let has_backed_off = is_reading
            && !is_needed
            && (!matches!(self.state, State::Idle) || now < self.reads_count_until);
        if has_backed_off {
            self.back_off_for_reads(now, observation, plan);
        }

        self.leftover.follow(&balloon);
        let demand = Demand { excess: host.excess(observation), is_idle, is_reading };
        let is_active = if self.inflation().is_some() {
            self.advance(now, observation, &balloon, host, demand, plan);
            self.inflation().is_some()
        } else if let State::Delegated { started, .. } = self.state {
            let is_running = observation.paging.is_busy || now < started + WINDOW;
            if !is_running {
                self.finish(now, observation, &balloon, plan);
            }
            is_running
        } else {
            // An operator's park has a trim of its own.
            !observation.paging.is_busy
                && self.start_if_due(now, observation, &balloon, demand, plan)
        };
        let checkpoint = (balloon.actual, now);
        if let Some(inflation) = self.inflation() {
            self.deflation = Some(Deflation { end: inflation.initial_balloon, checkpoint });
        } else if let Some(deflation) = &mut self.deflation
            && balloon.actual + DEAD_BAND <= deflation.checkpoint.0
        {
            deflation.checkpoint = checkpoint;
        }
        Outcome { is_active, has_backed_off }
    }

    /// Idle → Inflated or Delegated. Returns whether a trim is due.
    fn start_if_due(
        &mut self,
        now: Duration,
        observation: &Observation,
        balloon: &Balloon,
        demand: Demand,
        plan: &mut Plan,
    ) -> bool {
        let least = observation.min_trim() * if self.is_parked { PARKED_TRIM_FACTOR } else { 1 };
        let amount = reclaimable(observation, balloon, self.leftover);
        if amount < least {
            self.shortfall = 0;
            return false;
        }
        let is_due = now >= self.blocked_until
            && (demand.is_idle && now >= self.cooldown_until && !self.refill.is_refilled()
                || demand.excess > 0);
        // An init drops all the cache, and only the balloon can stop at a ceiling or at a minimum.
        if is_due
            && observation.paging.can_trim_itself
            && demand.excess == 0
            && observation.minimum == 0
        {
            plan.trim_by_init = true;
            plan.decide(Action::TrimByInit, Reason::Idle, amount);
            let footprint = observation.held + observation.swapped;
            (self.state, self.shortfall) = (State::Delegated { started: now, footprint }, 0);
        } else if is_due && balloon.stats.age() <= WINDOW {
            let mut inflation = Inflation::new(now, observation, balloon);
            demand.grow(&mut inflation, now, observation, balloon, plan);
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
        demand: Demand,
        plan: &mut Plan,
    ) {
        let State::Inflated(inflation) = &mut self.state else { return };
        if host.is_dry_run {
            // Nothing more can be learnt from a balloon that was never inflated.
            (self.state, self.blocked_until) = (State::Idle, now + TRIM_COOLDOWN);
            return;
        }
        let is_wanted = demand.excess > 0 || demand.is_idle;
        let spare = host
            .ceiling
            .filter(|_| demand.is_reading)
            .and_then(|ceiling| ceiling.checked_sub(observation.held));
        match (inflation.progress(now, balloon, is_wanted || inflation.is_ending), spare) {
            (Progress::Stalled(shortfall), _) => {
                self.shortfall = shortfall;
                self.abort(now, Reason::NoProgress, plan);
            }
            (Progress::Settled, _) if inflation.is_ending => {
                self.finish(now, observation, balloon, plan)
            }
            (Progress::Inflating, _) | (Progress::Settling, None) | (_, Some(..DEAD_BAND)) => {}
            // The cache is in use, so the guest gets back whatever its ceiling allows.
            (_, Some(spare)) => {
                // A balloon holds whole pages, and one that is short of its target counts as distress.
                let spare = spare / MIN_STEP * MIN_STEP;
                inflation.lease = inflation.lease.saturating_sub(spare);
                plan.decide_step(Action::Release, Reason::DiskReads, spare);
                if inflation.lease == 0 {
                    self.state = State::Idle;
                }
            }
            (Progress::Settled, None) => {
                let has_more = reclaimable(observation, balloon, self.leftover) >= MIN_TRIM_STEP;
                match (has_more, is_wanted) {
                    (true, true) => demand.grow(inflation, now, observation, balloon, plan),
                    (true, false) => self.release(
                        if host.ceiling.is_some() { Reason::Fits } else { Reason::Busy },
                        plan,
                    ),
                    (false, _) if demand.excess == 0 => match demand
                        .is_idle
                        .then(|| inflation.end(now, observation, balloon))
                        .flatten()
                    {
                        Some(amount) => plan.decide(Action::Trim, Reason::Idle, amount),
                        None => self.finish(now, observation, balloon, plan),
                    },
                    (false, _) => {}
                }
            }
        }
    }

    /// Inflated or Delegated → Idle, with nothing left to take.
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
        self.refill = Refill::after_trim(self.taken(observation), observation, balloon);
        (self.leftover, self.reads_count_until) =
            (Leftover::of(observation, balloon), now + TRIM_COOLDOWN);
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

/// Why a trim is wanted, or is not.
#[derive(Clone, Copy)]
struct Demand {
    /// What the guest holds above its ceiling.
    excess: u64,
    is_idle: bool,
    is_reading: bool,
}

impl Demand {
    /// An idle guest gives up all that it can, and a busy one only its excess.
    fn grow(
        self,
        inflation: &mut Inflation,
        now: Duration,
        observation: &Observation,
        balloon: &Balloon,
        plan: &mut Plan,
    ) {
        let wanted = if self.is_idle { self.excess.max(balloon.cache() / 2) } else { self.excess };
        let reason = if self.excess > 0 { Reason::Budget } else { Reason::Idle };
        plan.decide(Action::Trim, reason, inflation.grow(now, observation, balloon, wanted));
    }
}
