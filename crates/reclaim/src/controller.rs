//! One guest's policy: back off if it is harmed, and otherwise take what is cheapest first.

use std::time::Duration;

use crate::offload::Offload;
use crate::signs::{Rates, Signs, bytes};
use crate::trim::{self, Trim};
use crate::tuning::*;
use crate::{Action, Claim, Habit, Observation, Plan, Reason, Surroundings};

/// The policy for one guest. It learns all that it knows from its observations.
#[derive(Debug)]
pub struct Controller {
    last: Observation,
    signs: Signs,
    trim: Trim,
    offload: Offload,
    /// When the guest last grew or was harmed.
    disturbed_at: Duration,
    harmed_at: Option<Duration>,
    harm_told_at: Option<Duration>,
    /// The least that it has held since it last grew.
    low_water: u64,
    lazy_since: Option<Duration>,
    lazy_dropped_at: Option<Duration>,
    /// Since when its ceiling has kept it from what it wants.
    pressed_since: Option<Duration>,
    claim: Claim,
    working_set: u64,
    refault_rate: u64,
}

impl Controller {
    /// Starts from a first observation, which should be stepped with next.
    pub fn new(now: Duration, seen: &Observation) -> Self {
        Self {
            last: *seen,
            signs: Signs::new(now, seen),
            trim: Trim::default(),
            offload: Offload::default(),
            disturbed_at: now,
            harmed_at: None,
            harm_told_at: None,
            low_water: seen.held,
            lazy_since: None,
            lazy_dropped_at: None,
            pressed_since: None,
            claim: Claim::default(),
            working_set: seen.held,
            refault_rate: 0,
        }
    }

    /// The guest's claim on the budget.
    pub fn claim(&self) -> Claim {
        self.claim
    }

    /// An estimate of the memory that the guest uses. It comes down from above as reclaim goes on.
    pub fn working_set(&self) -> u64 {
        self.working_set
    }

    /// The pages that have come back from swap in a second, lately.
    pub fn refault_rate(&self) -> u64 {
        self.refault_rate
    }

    /// How far the balloon fell short of the last target that it was given up on.
    pub fn shortfall(&self) -> u64 {
        self.trim.shortfall
    }

    /// Decides what to do about the guest.
    pub fn step(&mut self, now: Duration, seen: &Observation, around: &Surroundings) -> Plan {
        let mut plan = Plan::default();
        let rates = self.signs.update(now, seen, &around.swap, self.trim.lease());
        self.note_growth(now, seen);
        self.assess_harm(now, seen, &rates, around, &mut plan);
        let is_calm = now >= self.disturbed_at + CALM;
        let excess = around.excess(seen);

        self.drop_lazy(now, seen, around, &mut plan);
        let is_trimming = (!plan.drop_lazy || self.trim.lease() > 0)
            && self.trim.step(now, seen, &rates, around, is_calm, &mut plan);
        // A trim backs off by itself when the guest reads its files again.
        let has_backed_off =
            plan.decisions.iter().any(|decision| decision.action == Action::BackOff);
        if has_backed_off {
            (self.harmed_at, self.disturbed_at) = (Some(now), now);
        }
        let is_calm = is_calm && !has_backed_off;
        self.estimate(seen, &rates, around);

        let is_pressed =
            !around.is_kernels && around.ceiling.is_some_and(|ceiling| self.claim.demand > ceiling);
        self.pressed_since = is_pressed.then(|| self.pressed_since.unwrap_or(now));
        // Cheaper means, in this guest or in others, have a moment to make room.
        let head_start = if is_trimming { TRIM_HEAD_START } else { WINDOW };
        let has_head_start = self.pressed_since.is_some_and(|since| now < since + head_start);
        if is_pressed && !has_head_start && !self.offload.is_blocked(seen, around, &mut plan) {
            plan.ceiling = around.ceiling.map(|ceiling| ceiling.max(seen.floor()));
            if excess > 0 {
                plan.decide(Action::Offload, Reason::Budget, excess);
            }
        }
        // What has been given up, and is about to be dropped, must not be written to swap.
        if is_calm && excess == 0 && !is_trimming && !plan.drop_lazy {
            self.offload.step(now, seen, &rates, around, &mut plan);
        } else {
            self.offload.interrupt();
        }

        plan.balloon = self.trim.lease();
        plan.protect = self.protection(now, seen, around);
        let is_busy = !is_calm
            || is_trimming
            || plan.ceiling.is_some()
            || has_head_start
            || plan.drop_lazy
            || self.offload.is_running();
        plan.next_look = if is_busy || plan.balloon > 0 { BUSY_LOOK } else { IDLE_LOOK };
        self.last = *seen;
        plan
    }

    fn note_growth(&mut self, now: Duration, seen: &Observation) {
        if seen.held > self.low_water + DEAD_BAND.max(self.low_water / GROWTH_DIVISOR) {
            (self.disturbed_at, self.low_water) = (now, seen.held);
        }
        // What a step takes may come straight back, and that is no growth.
        if !self.offload.is_running() {
            self.low_water = self.low_water.min(seen.held);
        }
    }

    fn assess_harm(
        &mut self,
        now: Duration,
        seen: &Observation,
        rates: &Rates,
        around: &Surroundings,
        plan: &mut Plan,
    ) {
        let kills = self.last.balloon.zip(seen.balloon);
        let has_killed = kills.is_some_and(|(old, new)| new.oom_kills > old.oom_kills);
        let distress = (has_killed || self.trim.causes_distress(seen)).then_some(Reason::Distress);
        let Some(reason) = distress.or(rates.harm(seen.held)) else { return };
        // Harm that goes on is one back-off, but is told at this pace, however often the guest is looked at.
        if self.harm_told_at.is_none_or(|then| now >= then + CALM) {
            self.harm_told_at = Some(now);
            let is_new = self.harmed_at.is_none_or(|then| now >= then + CALM);
            plan.decide(if is_new { Action::BackOff } else { Action::Protect }, reason, seen.held);
        }
        self.trim.back_off(now, reason, plan);
        self.offload.back_off(now, seen, around);
        (self.harmed_at, self.disturbed_at) = (Some(now), now);
    }

    fn drop_lazy(
        &mut self,
        now: Duration,
        seen: &Observation,
        around: &Surroundings,
        plan: &mut Plan,
    ) {
        self.lazy_since = (seen.lazy >= DEAD_BAND).then(|| self.lazy_since.unwrap_or(now));
        let Some(since) = self.lazy_since else { return };
        let (reason, is_due) = if around.is_tight {
            (Reason::Budget, self.lazy_dropped_at.is_none_or(|then| now >= then + WINDOW))
        } else {
            (Reason::Idle, now >= since.max(self.disturbed_at) + LAZY_PATIENCE)
        };
        if is_due {
            (plan.drop_lazy, self.lazy_since, self.lazy_dropped_at) = (true, None, Some(now));
            plan.decide(Action::DropLazy, reason, seen.lazy);
        }
    }

    /// The claim affects other guests, so nothing that this one says goes into it.
    fn estimate(&mut self, seen: &Observation, rates: &Rates, around: &Surroundings) {
        let coming_back = |rate: f64| bytes(rate * WINDOW.as_secs_f64());
        let overflows =
            seen.held + seen.swapped > around.budget && self.signs.is_thrashing(seen.held);
        let habit = if overflows && self.signs.is_scanning() {
            Habit::Streaming
        } else if rates.cpu < SLEEPING_CPU && !self.signs.has_recalled(seen.held) {
            Habit::Sleeping
        } else {
            Habit::Working
        };
        let withheld = if rates.reads > READ_TRICKLE { self.trim.taken(seen) } else { 0 };
        let demand = seen.held.saturating_sub(seen.lazy)
            + coming_back(rates.refaults).min(seen.swapped)
            + withheld;
        self.claim = Claim {
            floor: seen.floor(),
            demand,
            lazy: seen.lazy,
            weight: seen.weight,
            habit,
            overflows,
        };

        let balloon = seen.live_balloon().filter(|_| !self.trim.is_cache_in_use);
        let idle =
            balloon.map_or(0, |balloon| trim::gain(seen, &balloon).saturating_sub(seen.swapped));
        self.refault_rate = bytes(rates.refaults) / PAGE;
        let missed = coming_back(rates.hot).min(seen.swapped);
        self.working_set = seen.held.saturating_sub(seen.lazy + idle) + missed;
    }

    /// Whether it has been harmed lately.
    fn is_recovering(&self, now: Duration) -> bool {
        self.harmed_at
            .is_some_and(|then| now < then + FIRST_COOLDOWN || self.offload.is_resting(now))
    }

    /// Steers the kernel's own reclaim, should it come to that, to guests that sleep or stream.
    fn protection(&self, now: Duration, seen: &Observation, around: &Surroundings) -> u64 {
        let share = around.ceiling.unwrap_or(around.budget);
        let wanted = share.min(self.claim.demand + DEAD_BAND);
        let earned = match self.claim.habit {
            _ if self.offload.is_running() => 0,
            _ if !around.is_tight => {
                if self.is_recovering(now) {
                    wanted
                } else {
                    0
                }
            }
            // Running is no proof of need, and what one guest is spared, another loses.
            Habit::Working
                if self.signs.has_recalled(seen.held) || self.offload.is_at_wall(now) =>
            {
                wanted
            }
            Habit::Streaming if around.spares_streamers => wanted,
            // If everything were protected, nothing would be.
            Habit::Streaming => wanted / 2,
            Habit::Working | Habit::Sleeping => 0,
        };
        // Rounded, so that it does not change with every look.
        earned.next_multiple_of(LEAST_STEP).max(if seen.minimum > 0 { seen.floor() } else { 0 })
    }
}
