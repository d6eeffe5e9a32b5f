//! The state that the policy keeps for one guest. The need and the offers are calculated from it,
//! the choice records its orders in it, and the feedback updates it.

mod cooldown;
mod refaults;
mod trims;

use std::time::Duration;

use self::cooldown::Cooldowns;
pub(super) use self::refaults::RateWindow;
use self::refaults::RecentRefaults;
use self::trims::{Leftover, TrimmedCache};
use super::costs::Costs;
use super::math::to_u64;
use crate::mechanisms::Order;
use crate::tuning::*;
use crate::{Action, Decision, Leases, Observation, Reason};

/// What a guest does with its memory, as the host measures it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Activity {
    /// The guest uses its memory. This is assumed until something else is measured.
    #[default]
    Working,
    /// The guest scans through more memory than the whole budget could hold.
    Streaming,
    /// The guest has been idle for [`SLEEP_TIME`].
    Sleeping,
}

/// The policy's estimates for one guest, which the service reports.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    /// What the guest does with its memory.
    pub activity: Activity,
    /// The memory that the guest uses. The estimate starts high, and falls as reclaim takes memory
    /// that does not come back.
    pub working_set: u64,
    /// The recent rate of refaults from the host's swap, in pages per second.
    pub refault_rate: u64,
    /// The total time that the guest has waited for memory to come back.
    pub stall: Duration,
    /// How far the balloon fell short of its target, if the last trim gave up on that target.
    pub shortfall: u64,
    /// The guest's share of the budget, while the guests together want more than the budget.
    pub ceiling: Option<u64>,
}

/// An order in progress.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pending {
    pub order: Order,
    pub reason: Reason,
    /// The host memory that the order is expected to free.
    pub gain: u64,
    /// The bytes that the action has to process to take its whole offer.
    pub work: u64,
    /// The host memory that the guest held when the order started.
    pub held: u64,
    pub started: Duration,
    /// The order is overdue from this time on.
    pub due: Duration,
}

/// Detects an idle guest that takes back most of what a trim or a park has just freed.
#[derive(Clone, Copy, Debug)]
pub(super) struct ReboundCheck {
    pub action: Action,
    /// When the order ended.
    pub ended: Duration,
    /// The memory is back only if the guest holds more than this.
    pub held: u64,
    /// The guest's count of refaults must also have reached this. khugepaged makes a guest grow
    /// too, so growth alone does not show that parked memory is back.
    pub refaults: u64,
}

impl ReboundCheck {
    pub fn has_rebounded(&self, now: Duration, observed: &Observation) -> bool {
        now < self.ended + REACTION_TIME
            && observed.held > self.held
            && observed.faults.refaults >= self.refaults
    }
}

/// What a trim could return to the host.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Trimmable {
    /// Free memory that the guest has not reported.
    pub free: u64,
    /// That free memory together with the guest's page cache.
    pub with_cache: u64,
}

/// All that the policy keeps about one guest.
#[derive(Debug, Default)]
pub struct Account {
    /// The leases that the guest should have until the next step.
    pub leases: Leases,
    /// The policy's estimates for the guest.
    pub estimate: Estimate,
    /// New decisions, for the caller to drain. The policy never reads them back.
    pub decisions: Vec<Decision>,

    /// The latest observation.
    pub(super) observed: Observation,
    pub(super) observed_at: Option<Duration>,
    pub(super) first_observed_at: Duration,
    /// When the guest last went from idle to active, which is taken as the start of its job.
    pub(super) active_since: Duration,

    pub(super) pending: Option<Pending>,
    pub(super) cooldowns: Cooldowns,
    pub(super) rebound_check: Option<ReboundCheck>,
    /// When the guest was last offloaded to keep the budget while it was active.
    pub(super) budget_offload_at: Option<Duration>,
    /// Until when the guest keeps drop-behind.
    pub(super) drops_behind_until: Duration,

    pub(super) refaults: RecentRefaults,
    pub(super) rate_window: RateWindow,
    pub(super) trimmed_cache: TrimmedCache,
    pub(super) leftover: Leftover,
    /// The costs of this guest's own trims, whose speed depends on its driver.
    pub(super) trim_costs: Costs,

    pub(super) stall_reported_at: Option<Duration>,
    pub(super) reported_obstacle: Option<Reason>,
}

/// The guest's activity.
impl Account {
    /// Whether the guest is so new that its boot may still count in the guests' recent growth.
    pub(super) fn is_new(&self, now: Duration) -> bool {
        now < self.first_observed_at + SETTLE_TIME + 2 * REACTION_TIME
    }

    pub(super) fn is_woken(&self) -> bool {
        self.observed.woken_ago.is_some_and(|age| age < WAKE_TIME)
    }

    /// Whether the guest has just used its CPU or its devices, or has been woken for a job.
    pub(super) fn is_active(&self) -> bool {
        self.observed.idle < SETTLE_TIME || self.is_woken()
    }

    /// Whether the guest's job has only just started. The headroom is kept for such jobs.
    pub(super) fn is_starting(&self, now: Duration) -> bool {
        self.is_active() && now < self.active_since + 2 * REACTION_TIME
    }

    /// Whether the guest has been idle for the time of `--reclaim-idle`, if that is set.
    pub(super) fn has_idled_for(&self, reclaim_idle: Option<Duration>) -> bool {
        reclaim_idle.is_some_and(|time| self.observed.idle >= time) && !self.is_active()
    }
}

/// The guest's memory.
impl Account {
    /// Estimates how much a trim would return to the host, and how much a park could then move to
    /// swap.
    pub fn savings(&self) -> (u64, u64) {
        let above_floor = self.observed.above_floor();
        let trimmed = self.trimmable().with_cache.min(above_floor);
        let can_swap = self.observed.swap_obstacle.is_none();
        (trimmed, if can_swap { above_floor - trimmed } else { 0 })
    }

    pub(super) fn trimmable(&self) -> Trimmable {
        let Some(balloon) = self.observed.balloon else { return Trimmable::default() };
        let unreported = self.observed.unreported_free();
        let free = unreported.saturating_sub(self.leftover.free).min(balloon.room());
        let cache = balloon.cache().saturating_sub(self.leftover.cache);
        Trimmable { free, with_cache: (free + cache).min(balloon.room()) }
    }

    pub(super) fn weight(&self) -> f64 {
        self.observed.weight.max(1).into()
    }

    /// Whether the guest's recent stalls show that it needs what was taken from it. The threshold
    /// is where an active guest's offer to swap becomes too risky to take for headroom.
    pub(super) fn is_under_pressure(&self) -> bool {
        self.refaults.stall_fraction() * ACTIVITY_FACTOR.powi(2) > MAX_RISK
    }

    /// Whether this guest alone keeps using more memory than all the guests may have together.
    pub(super) fn overflows(&self, capacity: u64) -> bool {
        self.observed.footprint() > capacity && self.is_under_pressure()
    }

    /// Estimates what the guest would hold if nothing were taken from it.
    pub(super) fn demand(&self) -> u64 {
        self.observed.held.saturating_sub(self.observed.lazy)
            + self.observed.swapped.min(to_u64(self.refaults.bytes))
    }
}

/// Orders and decisions.
impl Account {
    /// The order in progress, unless it is overdue.
    pub(super) fn pending_on_time(&self, now: Duration) -> Option<Pending> {
        self.pending.filter(|pending| now < pending.due)
    }

    /// Records a decision that is not an order, with the memory that the guest holds.
    pub(super) fn decide(&mut self, action: Action, reason: Reason) {
        self.decisions.push(Decision { action, reason, bytes: self.observed.held, price: None });
    }

    pub(super) fn record_release(&mut self, reason: Reason, bytes: u64) {
        self.decisions.push(Decision { action: Action::Release, reason, bytes, price: None });
    }

    /// Gives up the lease on the guest's balloon, if there is one.
    pub(super) fn release_balloon(&mut self, reason: Reason) {
        let leased = std::mem::take(&mut self.leases.balloon);
        if leased > 0 {
            self.record_release(reason, leased);
        }
    }
}
