//! The feedback: what one guest has paid for what was taken from it. All of it fades with time.

use std::time::Duration;

use strum::EnumCount;

use super::offers::{Costs, Market};
use super::{Leases, Settings, bytes, faded};
use crate::mechanisms::{Ended, Order};
use crate::tuning::*;
use crate::{Action, Decision, Observation, Reason};

const PAGE: f64 = 4096.0;

/// What a guest does with its memory, as the host measures it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Activity {
    /// It uses its memory. This is assumed until something else is measured.
    #[default]
    Working,
    /// It scans through more memory than the whole budget could hold.
    Streaming,
    /// It has been idle for [`SLEEP_TIME`].
    Sleeping,
}

/// What the policy makes of a guest, for people to read.
#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    /// What it does with its memory.
    pub activity: Activity,
    /// The memory that it uses. This starts at all that it holds, and comes down as reclaim goes on.
    pub working_set: u64,
    /// The pages that have recently come back from swap in a second.
    pub refault_rate: u64,
    /// The time that it has waited for memory to come back, in all.
    pub stall: Duration,
    /// How far the balloon fell short of the last target that the policy gave up on.
    pub shortfall: u64,
    /// Its share of the budget, while the guests want more than there is.
    pub ceiling: Option<u64>,
}

/// How an order has ended, by the kernel's figures.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// What its VMM has said.
    pub ended: Ended,
    /// The host memory that it has freed.
    pub freed: u64,
    /// The CPU time that it took, in the guest, its VMM and the service.
    pub cpu: Duration,
}

/// An order in progress.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pending {
    pub order: Order,
    pub reason: Reason,
    pub gain: u64,
    pub work: u64,
    /// What the guest held at the start.
    pub held: u64,
    pub started: Duration,
    /// It should have ended by then.
    pub due: Duration,
}

/// What has come back to a guest lately, in bytes, and the seconds that it has waited for that.
#[derive(Clone, Copy, Debug, Default)]
struct Returns {
    refaulted: f64,
    /// The part of that which belongs to a working set.
    activated: f64,
    stalled: f64,
    /// What it has read from its disks of the cache that a trim took.
    reread: f64,
}

/// The last order for an idle guest, and the figures that would show most of its gain to be back.
#[derive(Clone, Copy, Debug)]
struct Gain {
    action: Action,
    ended: Duration,
    held: u64,
    /// khugepaged makes a guest grow too, so what was parked counts as back only if it has refaulted.
    refaults: u64,
}

/// What the last trim could not take, and the next will not.
#[derive(Clone, Copy, Debug, Default)]
struct Leftover {
    /// Until the guest has been trimmed, `free` is a guess from the other guests.
    is_measured: bool,
    free: u64,
    /// The part of that which even a full balloon has left.
    free_after_all: u64,
    cache: u64,
}

/// All that the policy keeps about one guest.
#[derive(Debug, Default)]
pub struct Account {
    /// What should stand until the next step.
    pub leases: Leases,
    /// What the policy makes of the guest.
    pub estimate: Estimate,
    /// What has been decided, for the caller to take. The policy never reads this back.
    pub decisions: Vec<Decision>,
    pub(super) seen: Observation,
    pub(super) pending: Option<Pending>,
    /// How fast a trim is depends on the guest's driver.
    pub(super) own_costs: Costs,
    /// When it was last offloaded to keep the budget, while it was at work.
    cut_at: Option<Duration>,
    found_at: Duration,
    at: Option<Duration>,
    at_work_since: Duration,
    returns: Returns,
    /// When the present window of the rates began, and the pages and the stall since.
    window: (Duration, u64, Duration),
    harm_reported: Option<Duration>,
    obstacle_reported: Option<Reason>,
    /// The page cache that the last trim took, and the part of that which has not been read again.
    trimmed: (u64, u64),
    leftover: Leftover,
    last_gain: Option<Gain>,
    /// For each action, when it may be tried again, and how long its last rest was.
    rests: [(Duration, Duration); Action::COUNT],
}

impl Account {
    /// About how much a trim would return to the host, and how much a park could then move to swap.
    pub fn savings(&self) -> (u64, u64) {
        let above_floor = self.seen.above_floor();
        let trimmed = self.trimmable().1.min(above_floor);
        (trimmed, if self.seen.swap_obstacle.is_none() { above_floor - trimmed } else { 0 })
    }

    /// What a trim could return to the host: of unreported free memory, and of that together with the page cache.
    pub(super) fn trimmable(&self) -> (u64, u64) {
        let Some(balloon) = self.seen.balloon else { return (0, 0) };
        let free = self.unused().saturating_sub(self.leftover.free).min(balloon.room());
        (free, (free + balloon.cache().saturating_sub(self.leftover.cache)).min(balloon.room()))
    }

    /// The unreported free memory that a small balloon has missed, because the guest's driver takes other pages first.
    pub(super) fn missed(&self) -> u64 {
        self.leftover.free.saturating_sub(self.leftover.free_after_all)
    }

    /// Every Linux keeps some free memory where no balloon reaches it, and another VMM's own memory looks the same. So a
    /// guest that has not been trimmed is taken to have as much of that as the guest that has shown the least.
    pub(super) fn guess_leftovers(accounts: &mut [&mut Self]) {
        let measured = accounts.iter().filter(|account| account.leftover.is_measured);
        let least = measured.map(|account| account.leftover.free).min().unwrap_or(0);
        for account in accounts.iter_mut().filter(|account| !account.leftover.is_measured) {
            account.leftover.free = least.min(account.seen.size / RESERVE_DIVISOR);
        }
    }

    /// What the host has for the guest that the guest has freed.
    pub(super) fn unused(&self) -> u64 {
        self.seen.balloon.map_or(0, |balloon| {
            self.seen.footprint().saturating_sub(balloon.used() + self.seen.growth)
        })
    }

    pub(super) fn weight(&self) -> f64 {
        self.seen.weight.max(1).into()
    }

    /// Whether its start may still be a part of the guests' recent growth.
    pub(super) fn is_new(&self, now: Duration) -> bool {
        now < self.found_at + SETTLE_TIME + 2 * REACTION_TIME
    }

    pub(super) fn is_woken(&self) -> bool {
        self.seen.woken_ago.is_some_and(|age| age < WAKE_TIME)
    }

    pub(super) fn is_at_work(&self) -> bool {
        self.seen.idle < SETTLE_TIME || self.is_woken()
    }

    /// Whether its job is so new that the headroom is meant for it.
    pub(super) fn is_starting(&self, now: Duration) -> bool {
        self.is_at_work() && now < self.at_work_since + 2 * REACTION_TIME
    }

    /// Whether it has lately had to give memory to keep the budget, in a job that is past its start.
    pub(super) fn is_being_cut(&self, now: Duration) -> bool {
        let is_past_start = self.is_at_work() && !self.is_starting(now);
        is_past_start && self.cut_at.is_some_and(|then| now < then + HALF_LIFE)
    }

    /// Whether it has been idle for the time of `--reclaim-idle`.
    pub(super) fn is_past(&self, reclaim_idle: Option<Duration>) -> bool {
        reclaim_idle.is_some_and(|time| self.seen.idle >= time) && !self.is_at_work()
    }

    /// A job that has just started is taken to need all that its guest has.
    pub(super) fn chance_of_unused(&self) -> f64 {
        let is_new =
            self.at.unwrap_or_default() < self.at_work_since + HALF_LIFE || self.is_woken();
        if self.is_at_work() && is_new { 1.0 } else { LEAST_CHANCE }
    }

    pub(super) fn chance_of_cache(&self) -> f64 {
        (self.returns.reread / self.trimmed.0.max(1) as f64).clamp(self.chance_of_unused(), 1.0)
    }

    /// The kernel takes a working guest's coldest pages first, so any stall shows that the rest are in use. A page-out
    /// takes any, so there the chance is the share of them that has come back before.
    pub(super) fn chance_from_swap(&self) -> f64 {
        let chance = if self.is_at_work() {
            self.stall_share()
        } else {
            self.returns.refaulted / self.seen.held.max(1) as f64
        };
        chance.clamp(self.chance_of_unused(), 1.0)
    }

    /// Its recent stall, as a share of what would be harm.
    fn stall_share(&self) -> f64 {
        self.returns.stalled / (STALL_LIMIT * HALF_LIFE.as_secs_f64())
    }

    /// Whether it has lately missed memory that was taken from it.
    pub(super) fn has_shown_need(&self) -> bool {
        self.stall_share() * ACTIVITY_FACTOR.powi(2) > MAX_RISK
    }

    /// Whether it keeps going through more memory than the guests may have together.
    pub(super) fn overflows(&self, capacity: u64) -> bool {
        self.seen.footprint() > capacity && self.has_shown_need()
    }

    /// What it would hold if it were left alone.
    pub(super) fn demand(&self) -> u64 {
        self.seen.held.saturating_sub(self.seen.lazy)
            + self.seen.swapped.min(bytes(self.returns.refaulted))
    }

    pub(super) fn pending_at(&self, now: Duration) -> Option<Pending> {
        self.pending.filter(|pending| now < pending.due)
    }

    pub(super) fn is_resting(&self, now: Duration, action: Action) -> bool {
        now < self.rests[action as usize].0
    }

    /// An action that has gained little is not tried again for a time, which doubles if it fails again soon after.
    fn rest(&mut self, now: Duration, action: Action, least: Duration) {
        let (until, length) = &mut self.rests[action as usize];
        let doubled = if now < *until + *length + HALF_LIFE { 2 * *length } else { Duration::ZERO };
        *length = doubled.max(least).clamp(SLICE, LONG_MEMORY);
        *until = now + *length;
    }

    pub(super) fn decide(&mut self, action: Action, reason: Reason, bytes: u64) {
        self.decisions.push(Decision { action, reason, bytes, price: None });
    }

    /// Says once why the guest cannot go to swap.
    pub(super) fn report_obstacle(&mut self, obstacle: Option<Reason>) {
        if let Some(reason) = obstacle.filter(|_| obstacle != self.obstacle_reported) {
            self.decide(Action::Hold, reason, self.seen.held);
            self.obstacle_reported = obstacle;
        }
    }

    pub(super) fn observe(
        &mut self,
        now: Duration,
        seen: Observation,
        market: &Market,
        settings: &Settings,
    ) {
        let was_at_work = self.is_at_work();
        let was_past = self.is_past(settings.reclaim_idle);
        let before = std::mem::replace(&mut self.seen, seen);
        let Some(then) = self.at.replace(now) else {
            self.found_at = now;
            self.at_work_since = now;
            self.window.0 = now;
            return;
        };
        if !was_at_work && self.is_at_work() {
            self.at_work_since = now;
        }
        // `--reclaim-idle` applies after each job, however much the job has fetched.
        let kept = if !was_past && self.is_past(settings.reclaim_idle) {
            0.0
        } else {
            faded(1.0, now - then, HALF_LIFE)
        };
        let Returns { refaulted, activated, stalled, reread } = &mut self.returns;
        [refaulted, activated, stalled, reread].into_iter().for_each(|sum| *sum *= kept);
        if settings.is_dry_run {
            self.pending = self.pending_at(now);
        }
        // Debian's kernel zeroes each page that it puts in the balloon, which fetches that page from swap.
        if !self
            .pending
            .is_some_and(|pending| pending.order.action.is_trim() && !settings.is_dry_run)
        {
            self.count_refaults(now, &before, market);
            self.check_balloon(now, &before);
        }
        self.count_rereads(&before);
        let is_back = |gain: &mut Gain| {
            now < gain.ended + REACTION_TIME
                && seen.held > gain.held
                && seen.faults.refaults >= gain.refaults
        };
        if let Some(gain) = self.last_gain.take_if(is_back) {
            self.rest(now, gain.action, HALF_LIFE);
        }
        self.update_estimate(market);
    }

    fn count_refaults(&mut self, now: Duration, before: &Observation, market: &Market) {
        let old = before.faults;
        let new = self.seen.faults;
        let pages = new.refaults.saturating_sub(old.refaults);
        // MGLRU counts a recent refault as both an activation and a restore, and the classic LRU as either.
        let activated = new
            .activations
            .saturating_sub(old.activations)
            .max(new.restores.saturating_sub(old.restores));
        // PSI misses the work of a fault, and waits for a disk too, since KVM leaves those to a kernel thread.
        let work = pages as f64 * PAGE * market.costs.get(Action::Park);
        let waits =
            new.major.saturating_sub(old.major) as f64 * market.host.swap.latency.as_secs_f64();
        let stall = (work + waits).max(self.seen.stall.saturating_sub(before.stall).as_secs_f64());
        self.returns.refaulted += pages as f64 * PAGE;
        self.returns.activated += activated as f64 * PAGE;
        self.returns.stalled += stall;

        let (start, window_pages, window_stall) = &mut self.window;
        let length = now - *start;
        let stall = Duration::from_secs_f64(stall);
        *window_pages += pages;
        *window_stall += stall;
        self.estimate.stall += stall;
        let is_harmed = *window_stall > length.max(SETTLE_TIME).mul_f64(STALL_LIMIT);
        if length >= SETTLE_TIME {
            self.estimate.refault_rate = bytes(*window_pages as f64 / length.as_secs_f64());
            self.window = (now, 0, Duration::ZERO);
        }
        // Harm that goes on is reported once in each lease of the protection that it earns.
        let since = self.harm_reported.map(|then| now - then);
        if is_harmed && !stall.is_zero() && since.is_none_or(|since| since >= LEASE_TIME) {
            let goes_on = since.is_some_and(|since| since < 2 * LEASE_TIME);
            let reason =
                if stall.as_secs_f64() > 2.0 * work { Reason::Stall } else { Reason::Refaults };
            self.decide(
                if goes_on { Action::Protect } else { Action::BackOff },
                reason,
                self.seen.held,
            );
            self.harm_reported = Some(now);
        }
    }

    fn count_rereads(&mut self, before: &Observation) {
        let (taken, unread) = &mut self.trimmed;
        let read = self.seen.disk_reads.saturating_sub(before.disk_reads).min(*unread);
        let reaches_half = *unread > *taken / 2 && *unread - read <= *taken / 2;
        *unread -= read;
        self.returns.reread += read as f64;
        if reaches_half {
            self.decide(Action::BackOff, Reason::DiskReads, self.seen.held);
        }
    }

    /// Releases a balloon that was left in the guest as soon as the guest runs short. Only the guest says that it does,
    /// so that earns it nothing else.
    fn check_balloon(&mut self, now: Duration, before: &Observation) {
        let Some(new) = self.seen.balloon else { return self.release(Reason::Unresponsive) };
        // A job uses those pages for a time, and they are as far out of reach after it.
        if !self.is_at_work() && !self.seen.is_awaited {
            self.leftover.free = self.leftover.free.min(self.unused() + self.seen.growth);
        }
        self.leftover.cache = self.leftover.cache.min(new.cache());
        let old = before.balloon.unwrap_or(new).stats;
        let is_distressed = new.actual < self.leases.balloon
            || new.available() < new.reserve() / 2
            || new.stats.oom_kills > old.oom_kills
            || new.stats.swap_out_bytes > old.swap_out_bytes;
        if self.is_woken() && self.seen.woken_ago < before.woken_ago.or(Some(Duration::MAX)) {
            self.release(Reason::Woken);
        } else if is_distressed && self.leases.balloon > 0 {
            self.decide(Action::BackOff, Reason::Distress, self.seen.held);
            self.release(Reason::Distress);
            self.rest(now, Action::Trim, HALF_LIFE);
        }
    }

    pub(super) fn release(&mut self, reason: Reason) {
        if let lease @ 1.. = std::mem::take(&mut self.leases.balloon) {
            self.decide(Action::Release, reason, lease);
        }
    }

    fn update_estimate(&mut self, market: &Market) {
        let Returns { refaulted, activated, .. } = self.returns;
        self.estimate.activity = if self.seen.idle >= SLEEP_TIME && !self.is_woken() {
            Activity::Sleeping
        } else if self.overflows(market.need.capacity) && activated * ACTIVITY_FACTOR < refaulted {
            Activity::Streaming
        } else {
            Activity::Working
        };
        let (free, all) = self.trimmable();
        let idle = if self.returns.reread > MIN_GAIN as f64 { free } else { all };
        let missing = self.seen.swapped.min(bytes(self.estimate.refault_rate as f64 * PAGE));
        self.estimate.working_set =
            self.seen.held.saturating_sub(self.seen.lazy + idle.saturating_sub(self.seen.swapped))
                + missing;
    }

    /// Returns the cost of the action for each byte, if the order has measured that.
    pub(super) fn finish(&mut self, now: Duration, outcome: Outcome) -> Option<(Action, f64)> {
        let Pending { order, reason, gain, work, held, started, .. } = self.pending.take()?;
        let action = order.action;
        let ended = outcome.ended;
        // A guest that is at work hides what a trim has gained, and what it has cost.
        let is_hidden = action.is_trim() && order.idle_ms.is_none();
        let is_done = ended.reason == Reason::Done;
        let has_gained = outcome.freed >= gain / 4 || is_hidden && is_done;
        if action == Action::Offload && reason == Reason::Budget && order.idle_ms.is_none() {
            self.cut_at = has_gained.then_some(now);
        }
        if !has_gained {
            // A guest that is slow to give gets no other order meanwhile, so that time is wasted too.
            let wasted =
                if ended.reason == Reason::NoProgress { now - started } else { outcome.cpu };
            self.rest(now, action, wasted.mul_f64(RESERVE_DIVISOR as f64));
        } else if action == Action::Offload && reason == Reason::Headroom && self.is_at_work() {
            self.rests[action as usize].0 = now + SETTLE_TIME;
        } else if order.idle_ms.is_some()
            && matches!(action, Action::Park | Action::Trim | Action::TrimByInit)
        {
            let pages = if action == Action::Park { outcome.freed / 2 / 4096 } else { 0 };
            self.last_gain = Some(Gain {
                action,
                ended: now,
                held: held.saturating_sub(outcome.freed / 4),
                refaults: self.seen.faults.refaults + pages,
            });
        }
        if action.is_trim() {
            self.finish_trim(order, outcome, has_gained);
        } else if !has_gained && is_done {
            self.decide(Action::Hold, Reason::Done, self.seen.held);
        }

        let work = if matches!(action, Action::Trim | Action::TrimFree) {
            work
        } else {
            outcome.freed.min(work)
        };
        let is_measured = has_gained && is_done && !is_hidden && work > 0 && !outcome.cpu.is_zero();
        let cost = is_measured.then(|| outcome.cpu.as_secs_f64() / work as f64)?;
        if action.is_trim() {
            self.own_costs.learn(action, cost);
        }
        Some((action, cost))
    }

    fn finish_trim(&mut self, order: Order, outcome: Outcome, has_gained: bool) {
        let Ended { reason, kept_bytes, shortfall_bytes, .. } = outcome.ended;
        self.estimate.shortfall = shortfall_bytes;
        if reason == Reason::Distress {
            self.decide(Action::BackOff, reason, self.seen.held);
            self.leases.balloon = 0;
        }
        self.decide(Action::Release, reason, outcome.freed);
        if order.action != Action::TrimFree {
            let taken = if order.idle_ms.is_some() { outcome.freed } else { order.bytes };
            self.trimmed = (taken, taken);
        }
        if let Some(balloon) = self.seen.balloon.filter(|_| reason == Reason::Done) {
            if has_gained && order.action != Action::TrimByInit {
                self.leases.balloon = kept_bytes;
            }
            self.leftover.is_measured = true;
            self.leftover.free = self.unused();
            if order.bytes == u64::MAX {
                self.leftover.free_after_all = self.unused();
                self.leftover.cache = balloon.cache();
            }
        }
    }
}
