//! One guest's policy: back off if it is harmed, and otherwise reclaim what is cheapest first.

use std::time::Duration;

use crate::ceiling::Ceiling;
use crate::evidence::Facts;
use crate::health::Health;
use crate::lazy::LazyDrop;
use crate::offload::Offload;
use crate::pace::Pace;
use crate::park::Park;
use crate::signals::{Rates, Signals, bytes};
use crate::sleep::Sleep;
use crate::trim::{Outcome, Trim};
use crate::tuning::*;
use crate::unevictable::Unevictable;
use crate::{
    Action, Activity, Claim, Evidence, FetchLimit, HostState, Observation, Plan, Reason, inflation,
};

/// The policy for one guest. All that it knows comes from its observations.
#[derive(Debug)]
pub struct Controller {
    signals: Signals,
    growth: Growth,
    health: Health,
    lazy: LazyDrop,
    trim: Trim,
    offload: Offload,
    park: Park,
    ceiling: Ceiling,
    unevictable: Unevictable,
    sleep: Sleep,
    pace: Pace,
    estimate: Estimate,
    checks: [Option<Evidence>; 6],
}

/// What the policy makes of a guest's memory use.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    /// The guest's claim on the budget.
    pub claim: Claim,
    /// The memory that the guest uses. This starts at all that it holds, and comes down as reclaim goes on.
    pub working_set: u64,
    /// The pages that have recently come back from swap in a second.
    pub refault_rate: u64,
    /// How far the balloon fell short of the last target that the policy gave up on.
    pub shortfall: u64,
    /// About how much a trim would return to the host, or `None` without a balloon and current statistics.
    pub trimmable: Option<u64>,
    /// About how much a park would then move to swap, if the guest sleeps.
    pub parkable: u64,
}

/// When a guest last grew.
#[derive(Debug)]
struct Growth {
    at: Duration,
    /// The least that it has held since.
    low_watermark: u64,
}

impl Growth {
    fn update(&mut self, now: Duration, held: u64, is_probing: bool) {
        if held > self.low_watermark + DEAD_BAND.max(self.low_watermark / GROWTH_DIVISOR) {
            *self = Self { at: now, low_watermark: held };
        }
        // What a probe takes may refault at once, and that is not growth.
        if !is_probing {
            self.low_watermark = self.low_watermark.min(held);
        }
    }
}

impl Controller {
    /// Starts from a first observation. Pass the same one to the first [`Self::step`].
    pub fn new(now: Duration, observation: &Observation) -> Self {
        Self {
            signals: Signals::new(now, observation),
            growth: Growth { at: now, low_watermark: observation.held },
            health: Health::default(),
            lazy: LazyDrop::default(),
            trim: Trim::default(),
            offload: Offload::default(),
            park: Park::new(observation),
            checks: Default::default(),
            ceiling: Ceiling::default(),
            unevictable: Unevictable::default(),
            sleep: Sleep::default(),
            pace: Pace::default(),
            estimate: Estimate { working_set: observation.held, ..Estimate::default() },
        }
    }

    /// The estimate as of the last step.
    pub fn estimate(&self) -> Estimate {
        self.estimate
    }

    /// Decides what to do about the guest until the next poll.
    pub fn step(&mut self, now: Duration, observation: &Observation, host: &HostState) -> Plan {
        let (mut plan, lease) = (Plan::default(), self.trim.lease());

        let rates = self.signals.update(now, observation, &host.swap, lease);
        self.growth.update(now, observation.held, self.offload.is_probing());
        self.health.recover(now);
        self.offload.observe(now, observation);
        self.sleep.step(now, observation, &rates, lease);
        self.park.observe(now, observation, self.sleep.is_awake());
        self.trim.yield_to_wake(now, observation, &mut plan);
        self.trim.watch_gain(observation, self.sleep.is_awake(), &mut plan);
        self.end_trim_if_distressed(now, observation, &mut plan);
        if let Some(reason) =
            rates.harm(observation.held).filter(|&reason| self.minds(reason, lease))
        {
            self.back_off(now, reason, observation, host, &mut plan);
        }

        self.lazy.step(now, observation, host, self.quiet_since(), &mut plan);
        if host.excess_cache >= MIN_STEP {
            plan.drop_cache = host.excess_cache;
            plan.decide(Action::DropCache, Reason::Budget, host.excess_cache);
        }
        // No new trim starts until the drop has shown what is left.
        let trim = if plan.drop_lazy && self.trim.lease() == 0 {
            Outcome::default()
        } else {
            // A trim can make the guest touch memory that it never had, which is not growth.
            let is_asleep = self.sleep.is_asleep() && (lease > 0 || self.is_settled(now));
            // Most of a trim's cost is in taking the free memory first, so one that cannot wait takes all it can.
            let is_urgent = lease > 0 || host.excess(observation) > 0;
            let is_idle = is_asleep || is_urgent && !self.sleep.is_awake();
            self.trim.is_parked = self.park.expects_refaults();
            self.trim.step(now, observation, &rates, host, is_idle, &mut plan)
        };
        if trim.has_backed_off {
            self.health.harm_by_trim(now);
        }
        self.estimate = self.make_estimate(now, observation, &rates, host);
        self.enforce_ceiling(now, observation, host, trim.is_active, &mut plan);

        // Memory that is about to be dropped or trimmed must not be written to swap first.
        let is_quiet = self.is_settled(now)
            && !trim.is_active
            && !plan.drop_lazy
            && !observation.paging.is_busy;
        let awaits_deflation = self.trim.is_deflating(now, observation);
        if is_quiet && host.excess(observation) == 0 && !awaits_deflation {
            self.use_swap(now, observation, &rates, host, &mut plan);
        } else {
            self.offload.interrupt();
        }

        plan.balloon = self.trim.lease();
        plan.protect = self.protection(now, observation, host);
        plan.fetch = self.fetch_limit(now, observation, host);
        let period = self.next_poll(now, !is_quiet || awaits_deflation, &plan);
        // A fetch limit has to be renewed.
        let is_calm = self.sleep.is_asleep() && plan.decisions.is_empty() && plan.fetch.is_none();
        plan.next_poll = self.pace.next_poll(now, period, is_calm);

        let facts = Facts {
            observation,
            rates: &rates,
            host,
            idle_time: self.sleep.idle_time(now),
            quiet_time: now.saturating_sub(self.quiet_since()),
            reclaimable: self.trim.reclaimable(now, observation),
            lease,
        };
        for decision in &mut plan.decisions {
            decision.evidence = facts.evidence(decision.action, decision.reason);
        }
        self.checks = facts.checks();
        plan
    }

    /// Parks a guest that sleeps, and offloads one that works in steps. One that has only paused is left alone.
    fn use_swap(
        &mut self,
        now: Duration,
        observation: &Observation,
        rates: &Rates,
        host: &HostState,
        plan: &mut Plan,
    ) {
        let may_park = self.sleep.is_asleep()
            && !self.park.declines(now, observation)
            && host.offload_obstacle(observation).is_none()
            && host.swap.room() >= observation.held;
        if may_park {
            self.park.step(now, observation, plan);
        }
        let awaits_trim = self.trim.reclaimable(now, observation) >= observation.min_trim()
            && now < self.quiet_since() + JOB_TIME;
        let is_spared = host.ceiling.is_none() && (awaits_trim || self.sleep.may_sleep_soon(now));

        if may_park || is_spared || observation.is_woken() || self.park.expects_refaults() {
            self.offload.interrupt();
        } else {
            self.offload.step(now, observation, rates, host, plan);
        }
    }

    /// Whether a sign of harm is one. While a guest with no work is trimmed, only its balloon's driver can stall.
    fn minds(&self, reason: Reason, lease: u64) -> bool {
        if lease > 0 {
            reason != Reason::Stall || self.sleep.is_awake()
        } else {
            !self.may_refault()
        }
    }

    /// Whether the guest has been parked, and is free to take its memory back.
    fn may_refault(&self) -> bool {
        self.park.expects_refaults() && !matches!(self.ceiling, Ceiling::Enforced { .. })
    }

    /// Fetching would hide the refaults that a probe looks for, and would work against a ceiling.
    fn fetch_limit(
        &self,
        now: Duration,
        observation: &Observation,
        host: &HostState,
    ) -> Option<FetchLimit> {
        let is_unlimited = host.ceiling.is_none() && !self.offload.has_stepped_recently(now);

        let has_room = is_unlimited && !host.is_tight && host.room / 2 >= observation.swapped;
        (observation.swapped >= MIN_STEP && !has_room).then_some(FetchLimit {
            bytes: host.room.min(observation.size) / DEAD_BAND * DEAD_BAND,
            on_refault: is_unlimited || self.may_refault(),
        })
    }

    fn next_poll(&self, now: Duration, is_changing: bool, plan: &Plan) -> Duration {
        let is_busy = is_changing
            || plan.page_out
            || plan.ceiling.is_some()
            || matches!(self.ceiling, Ceiling::Grace { .. })
            || self.offload.is_probing();
        if plan.balloon > 0 && self.sleep.is_asleep() && self.trim.outstanding() < SHORT_TRIM_STEP {
            TRIM_POLL_PERIOD
        } else if is_busy || plan.balloon > 0 {
            BUSY_POLL_PERIOD
        } else {
            self.sleep.due().map_or(IDLE_POLL_PERIOD, |due| {
                (due - now).clamp(BUSY_POLL_PERIOD, IDLE_POLL_PERIOD)
            })
        }
    }

    /// The figures that decide whether anything is done next, as of the last step.
    pub fn checks(&self) -> impl Iterator<Item = Evidence> {
        self.checks.into_iter().flatten()
    }

    /// When the guest last grew or was harmed.
    fn quiet_since(&self) -> Duration {
        self.growth.at.max(self.health.last_harm().unwrap_or_default())
    }

    fn is_settled(&self, now: Duration) -> bool {
        now >= self.quiet_since() + SETTLE_TIME
    }

    /// Only the balloon can make a guest short of its own memory, and only the guest says that it is. So distress
    /// ends a trim, but neither stops offloading nor earns protection.
    fn end_trim_if_distressed(
        &mut self,
        now: Duration,
        observation: &Observation,
        plan: &mut Plan,
    ) {
        let has_killed = self.trim.lease() > 0 && self.signals.has_new_oom_kill();
        if has_killed || self.trim.causes_distress(observation) {
            plan.decide(Action::BackOff, Reason::Distress, observation.held);
            self.trim.abort(now, Reason::Distress, plan);
        }
    }

    fn back_off(
        &mut self,
        now: Duration,
        reason: Reason,
        observation: &Observation,
        host: &HostState,
        plan: &mut Plan,
    ) {
        if let Some(action) = self.health.harm(now) {
            plan.decide(action, reason, observation.held);
        }
        self.trim.abort(now, reason, plan);
        self.offload.back_off(now, observation, host);
    }

    fn enforce_ceiling(
        &mut self,
        now: Duration,
        observation: &Observation,
        host: &HostState,
        is_trimming: bool,
        plan: &mut Plan,
    ) {
        let is_over = !host.kernel_enforces_limit
            && host.ceiling.is_some_and(|ceiling| self.estimate.claim.demand > ceiling);
        self.ceiling.step(now, is_over, is_trimming);
        // A guest whose floor has been raised is not over its ceiling, but the cause must still be reported.
        let is_exempt = host.ceiling.is_some() && self.estimate.claim.floor > observation.floor();
        let excess = host.excess(observation);
        let is_enforced = matches!(self.ceiling, Ceiling::Enforced { .. });
        let is_blocked =
            (is_enforced || is_exempt) && self.offload.is_blocked(observation, host, plan);
        if is_enforced && !is_blocked {
            plan.ceiling = host.ceiling.map(|ceiling| ceiling.max(observation.floor()));
            if excess > 0 {
                plan.decide(Action::Offload, Reason::Budget, excess);
            }
        }
        let is_offloading = plan.ceiling.is_some() && !host.is_dry_run;
        self.unevictable.step(now, observation, if is_offloading { excess } else { 0 }, plan);
    }

    /// The guest's minimum, or what cannot be taken from it if that is more. The other guests make up for that.
    fn floor(&self, now: Duration, observation: &Observation, host: &HostState) -> u64 {
        let unevictable = if host.kernel_enforces_limit {
            0
        } else if host.offload_obstacle(observation).is_none() {
            self.unevictable.bytes
        } else {
            observation.held
        };
        let cheap = observation.lazy + self.trim.reclaimable(now, observation);
        let floor =
            unevictable.min(observation.held.saturating_sub(cheap)).max(observation.floor());
        floor.max(self.park.floor(observation))
    }

    /// The claim affects other guests, so the guest's statistics count only for memory that cannot be offloaded.
    fn make_estimate(
        &self,
        now: Duration,
        observation: &Observation,
        rates: &Rates,
        host: &HostState,
    ) -> Estimate {
        let Observation { held, lazy, swapped, weight, .. } = *observation;
        let overflows = held + swapped > host.budget && self.signals.is_thrashing(held);
        let activity = if overflows && self.signals.is_scanning() {
            Activity::Streaming
        } else if self.sleep.is_asleep() && !self.signals.has_refaulted_recently(held) {
            Activity::Sleeping
        } else {
            Activity::Working
        };
        let in_one_window = |rate: f64| bytes(rate * WINDOW.as_secs_f64()).min(swapped);
        let missed_cache =
            if rates.reads > IDLE_DISK_RATE { self.trim.taken(observation) } else { 0 };
        let demand = held.saturating_sub(lazy) + in_one_window(rates.refaults) + missed_cache;

        let balloon = observation.live_balloon().filter(|_| !self.trim.is_cache_in_use);
        let idle = balloon
            .map_or(0, |balloon| inflation::unused(observation, &balloon).saturating_sub(swapped));
        let trimmable = balloon
            .map_or(0, |balloon| inflation::reclaimable(observation, &balloon, Default::default()))
            .min(held.saturating_sub(lazy));
        let may_park = self.sleep.is_asleep() && host.offload_obstacle(observation).is_none();
        let parkable =
            held.saturating_sub(lazy + trimmable + observation.floor().max(PARKED_FLOOR));
        Estimate {
            trimmable: observation.live_balloon().map(|_| trimmable),
            parkable: if may_park { parkable.min(host.swap.room()) } else { 0 },
            claim: Claim {
                floor: self.floor(now, observation, host),
                demand,
                lazy,
                weight,
                activity,
                overflows,
            },
            working_set: held.saturating_sub(lazy + idle) + in_one_window(rates.hot),
            refault_rate: bytes(rates.refaults) / PAGE,
            shortfall: self.trim.shortfall,
        }
    }

    /// The guest's `memory.low`. It steers the kernel's own reclaim towards guests that sleep or stream.
    fn protection(&self, now: Duration, observation: &Observation, host: &HostState) -> u64 {
        let Claim { demand, activity, .. } = self.estimate.claim;
        let full = host.ceiling.unwrap_or(host.budget).min(demand + DEAD_BAND);
        let is_recovering = self
            .health
            .last_harm()
            .is_some_and(|then| now < then + MIN_COOLDOWN || self.offload.is_cooling_down());
        let amount = match activity {
            _ if self.offload.is_probing() => 0,
            _ if !host.is_tight && is_recovering => full,
            _ if !host.is_tight => 0,
            // Protect only guests that have shown a need, since one guest's protection is another's loss.
            Activity::Working
                if self.signals.has_refaulted_recently(observation.held)
                    || self.offload.is_at_working_set() =>
            {
                full
            }
            Activity::Streaming if host.streamers_count_as_working => full,
            // The kernel needs some unprotected memory to reclaim, or it ignores protection altogether.
            Activity::Streaming => full / 2,
            Activity::Working | Activity::Sleeping => 0,
        };
        // This is rounded so that it does not change with every poll.
        amount.next_multiple_of(MIN_STEP).max(if observation.minimum > 0 {
            observation.floor()
        } else {
            0
        })
    }
}
