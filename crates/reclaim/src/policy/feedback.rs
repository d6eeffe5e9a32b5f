//! Step 4, the feedback: update a guest's account with what reclaim has cost that guest and gained
//! the host. The next offers are priced from that.
//!
//! [`observe`] handles each new observation of a guest, and [`finish`] the end of each order.

use std::time::Duration;

use super::account::{Account, Activity, Pending, RateWindow, ReboundCheck};
use super::math::{decay, to_u64};
use super::offers::Pricing;
use super::settings::Settings;
use crate::mechanisms::{Ended, Order};
use crate::observation::Tolerated;
use crate::tuning::*;
use crate::{Action, Observation, Reason};

/// The result of an order.
#[derive(Clone, Copy, Debug)]
pub struct Outcome {
    /// How the order ended, according to the guest's VMM.
    pub ended: Ended,
    /// The host memory that the order freed, according to the kernel.
    pub freed: u64,
    /// The CPU time that the order took in the guest, its VMM and the service.
    pub cpu: Duration,
}

/// Stores a new observation of a guest, and counts what has changed since the last one.
pub(super) fn observe(
    account: &mut Account,
    now: Duration,
    observed: Observation,
    pricing: &Pricing,
    settings: Settings,
) {
    let was_active = account.is_active();
    let had_idled = account.has_idled_for(settings.reclaim_idle);
    let before = std::mem::replace(&mut account.observed, observed);
    let Some(previous_time) = account.observed_at.replace(now) else {
        account.first_observed_at = now;
        account.active_since = now;
        account.rate_window = RateWindow::starting_at(now);
        return;
    };
    if !was_active && account.is_active() {
        account.active_since = now;
    }

    // `--reclaim-idle` applies after every job, however much that job has refaulted. So a guest's
    // history is cleared when it has been idle for that time.
    let clears_history = !had_idled && account.has_idled_for(settings.reclaim_idle);
    let factor = if clears_history { 0.0 } else { decay(1.0, now - previous_time, HALF_LIFE) };
    account.refaults.scale(factor);
    account.trimmed_cache.recent_rereads *= factor;

    // In a dry run no order gets an outcome, so each is forgotten when it is due.
    if settings.is_dry_run {
        account.pending = account.pending_on_time(now);
    }
    // Refaults during a trim do not show that the guest needs the memory: Debian's kernel zeroes
    // each page that it puts in the balloon, which fetches that page from swap. A trim also watches
    // the balloon by itself.
    let has_trim_order = account.pending.is_some_and(|pending| pending.order.action.is_trim());
    if !has_trim_order || settings.is_dry_run {
        count_refaults(account, now, &before, pricing);
        shrink_leftover(account);
        check_kept_balloon(account, now, &before);
    }
    if account.trimmed_cache.record_reads(observed.disk_reads.saturating_sub(before.disk_reads)) {
        account.decide(Action::BackOff, Reason::DiskReads);
    }
    if let Some(check) = account.rebound_check.take_if(|it| it.has_rebounded(now, &observed)) {
        account.cooldowns.back_off(now, check.action, HALF_LIFE);
    }
    account.estimate.activity = classify(account, pricing.need.capacity);
    account.estimate.working_set = working_set(account);
}

fn count_refaults(account: &mut Account, now: Duration, before: &Observation, pricing: &Pricing) {
    let faults = account.observed.faults.since(before.faults);
    // MGLRU counts a recent refault as both an activation and a restore, and the classic LRU as
    // either.
    let activated = faults.activations.max(faults.restores);
    let refaulted_bytes = faults.refaults as f64 * PAGE_SIZE as f64;

    // PSI misses the CPU time of a fault. It also misses waits for a disk, because KVM leaves those
    // to a kernel thread. So the stall is also estimated from the counts of faults.
    let cpu_seconds = refaulted_bytes * pricing.costs.estimate(Action::Park);
    let disk_seconds = faults.major as f64 * pricing.host.swap.latency.as_secs_f64();
    let psi_seconds = account.observed.stall.saturating_sub(before.stall).as_secs_f64();
    let stall_seconds = (cpu_seconds + disk_seconds).max(psi_seconds);
    let stall = Duration::from_secs_f64(stall_seconds);

    account.refaults.bytes += refaulted_bytes;
    account.refaults.activated_bytes += activated as f64 * PAGE_SIZE as f64;
    account.refaults.stall_seconds += stall_seconds;
    account.estimate.stall += stall;
    account.rate_window.pages += faults.refaults;
    account.rate_window.stall += stall;

    if !stall.is_zero() && account.rate_window.exceeds_stall_limit(now) {
        let is_mostly_waiting = stall.as_secs_f64() > 2.0 * cpu_seconds;
        report_stall(
            account,
            now,
            if is_mostly_waiting { Reason::Stall } else { Reason::Refaults },
        );
    }
    let length = now - account.rate_window.start;
    if length >= SETTLE_TIME {
        let rate = account.rate_window.pages as f64 / length.as_secs_f64();
        account.estimate.refault_rate = to_u64(rate);
        account.rate_window = RateWindow::starting_at(now);
    }
}

/// Records a back-off when a guest starts to stall. While the stall goes on, this records a
/// `protect` once in each [`LEASE_TIME`], which the thrashing alert relies on.
fn report_stall(account: &mut Account, now: Duration, reason: Reason) {
    let action = match account.stall_reported_at.map(|then| now - then) {
        Some(elapsed) if elapsed < LEASE_TIME => return,
        Some(elapsed) if elapsed < 2 * LEASE_TIME => Action::Protect,
        _ => Action::BackOff,
    };
    account.decide(action, reason);
    account.stall_reported_at = Some(now);
}

/// Lowers what counts as out of a trim's reach, if the guest has less than that left.
fn shrink_leftover(account: &mut Account) {
    let guest = &account.observed;
    let Some(balloon) = guest.balloon else { return };
    // A job may use the unreachable free pages for a time, but they are just as unreachable after
    // it. So only up-to-date statistics of an idle guest count.
    if !account.is_active() && !guest.awaits_stats {
        account.leftover.free = account.leftover.free.min(guest.unreported_free() + guest.growth);
    }
    account.leftover.cache = account.leftover.cache.min(balloon.cache());
}

/// Releases the balloon that a trim has left in a guest, if the guest has become unresponsive, has
/// been woken or is in distress. The guest controls the figures that show distress, so distress
/// earns it no protection.
fn check_kept_balloon(account: &mut Account, now: Duration, before: &Observation) {
    let Some(balloon) = account.observed.balloon else {
        return account.release_balloon(Reason::Unresponsive);
    };
    let has_new_wake = account.is_woken()
        && before.woken_ago.is_none_or(|earlier| account.observed.woken_ago < Some(earlier));
    let leased = account.leases.balloon;
    let baseline = before.balloon.unwrap_or(balloon).stats;
    if has_new_wake {
        account.release_balloon(Reason::Woken);
    } else if leased > 0 && balloon.shows_distress(leased, &baseline, Tolerated::default()) {
        account.decide(Action::BackOff, Reason::Distress);
        account.release_balloon(Reason::Distress);
        account.cooldowns.back_off(now, Action::Trim, HALF_LIFE);
    }
}

fn classify(account: &Account, capacity: u64) -> Activity {
    // The kernel activates few refaults of a scan, because each page comes back too late to count
    // as part of a working set.
    let has_few_activations =
        account.refaults.activated_bytes * ACTIVITY_FACTOR < account.refaults.bytes;
    if account.observed.idle >= SLEEP_TIME && !account.is_woken() {
        Activity::Sleeping
    } else if account.overflows(capacity) && has_few_activations {
        Activity::Streaming
    } else {
        Activity::Working
    }
}

/// What the guest holds, less what it would not miss, plus one second's worth of its refaults.
fn working_set(account: &Account) -> u64 {
    let guest = &account.observed;
    let trimmable = account.trimmable();
    let uses_cache = account.trimmed_cache.recent_rereads > MIN_GAIN as f64;
    let unused = if uses_cache { trimmable.free } else { trimmable.with_cache };
    let unused_and_resident = unused.saturating_sub(guest.swapped);
    let refaulting = guest.swapped.min(account.estimate.refault_rate.saturating_mul(PAGE_SIZE));
    guest.held.saturating_sub(guest.lazy + unused_and_resident) + refaulting
}

/// Ends a guest's pending order. If the order is a valid measurement of its action, this returns
/// the action and its CPU seconds for each byte.
pub(super) fn finish(
    account: &mut Account,
    now: Duration,
    outcome: Outcome,
) -> Option<(Action, f64)> {
    let pending = account.pending.take()?;
    let action = pending.order.action;
    let is_done = outcome.ended.reason == Reason::Done;
    // An order has no required idle time if its guest was active at the start.
    let was_active = pending.order.idle_ms.is_none();
    // A guest's own job allocates memory and uses CPU time, which masks a trim's gain and its cost.
    let is_masked = action.is_trim() && was_active;
    let has_paid_off = outcome.freed >= pending.gain / 4 || (is_masked && is_done);

    if action == Action::Offload && pending.reason == Reason::Budget && was_active {
        account.budget_offload_at = has_paid_off.then_some(now);
    }
    if has_paid_off {
        watch_for_effects(account, now, &pending, outcome.freed);
    } else {
        // A guest whose balloon is stuck gets no other order meanwhile, so the order's whole time
        // is wasted. The cooldown keeps the waste to a small fraction of the time.
        let is_stuck = outcome.ended.reason == Reason::NoProgress;
        let wasted = if is_stuck { now - pending.started } else { outcome.cpu };
        account.cooldowns.back_off(now, action, wasted.mul_f64(RESERVE_DIVISOR as f64));
    }
    if action.is_trim() {
        finish_trim(account, pending.order, outcome, has_paid_off);
    } else if !has_paid_off && is_done {
        account.decide(Action::Hold, Reason::Done);
    }

    let uses_balloon = matches!(action, Action::Trim | Action::TrimFree);
    let work = if uses_balloon { pending.work } else { outcome.freed.min(pending.work) };
    if !has_paid_off || !is_done || is_masked || work == 0 || outcome.cpu.is_zero() {
        return None;
    }
    let cost = outcome.cpu.as_secs_f64() / work as f64;
    if action.is_trim() {
        account.trim_costs.record(action, cost);
    }
    Some((action, cost))
}

/// Prepares to see whether the guest misses the memory that an order has freed.
fn watch_for_effects(account: &mut Account, now: Duration, pending: &Pending, freed: u64) {
    let action = pending.order.action;
    let was_idle = pending.order.idle_ms.is_some();
    if action == Action::Offload && pending.reason == Reason::Headroom && account.is_active() {
        // Headroom can wait, so the next offload waits until any refaults from this one have shown.
        account.cooldowns.block_until(now + SETTLE_TIME, action);
    } else if was_idle && matches!(action, Action::Park | Action::Trim | Action::TrimByInit) {
        let half_of_parked_pages = if action == Action::Park { freed / 2 / PAGE_SIZE } else { 0 };
        account.rebound_check = Some(ReboundCheck {
            action,
            ended: now,
            held: pending.held.saturating_sub(freed / 4),
            refaults: account.observed.faults.refaults + half_of_parked_pages,
        });
    }
}

/// Records what a trim has taken, what it has left in the balloon, and what it could not reach.
fn finish_trim(account: &mut Account, order: Order, outcome: Outcome, has_paid_off: bool) {
    let Ended { reason, kept_bytes, shortfall_bytes, .. } = outcome.ended;
    account.estimate.shortfall = shortfall_bytes;
    if reason == Reason::Distress {
        account.decide(Action::BackOff, reason);
        account.leases.balloon = 0;
    }
    account.record_release(reason, outcome.freed);
    if order.action != Action::TrimFree {
        // An active guest masks what was freed, so there the ordered amount stands in for it.
        let taken = if order.idle_ms.is_some() { outcome.freed } else { order.bytes };
        account.trimmed_cache.record_trim(taken);
    }

    let Some(balloon) = account.observed.balloon.filter(|_| reason == Reason::Done) else { return };
    if has_paid_off && order.action != Action::TrimByInit {
        account.leases.balloon = kept_bytes;
    }
    account.leftover.is_measured = true;
    account.leftover.free = account.observed.unreported_free();
    if order.bytes == u64::MAX {
        account.leftover.free_after_full_trim = account.leftover.free;
        account.leftover.cache = balloon.cache();
    }
}
