//! Calculates each guest's [`Leases`](crate::Leases), after the choice.

use super::account::{Account, Activity};
use super::math::to_u64;
use super::offers::Pricing;
use super::oom::{Candidate, oom_scores};
use super::share::{self, Claim};
use crate::tuning::*;
use crate::{Action, Observation, Reason};

pub(super) fn update(pricing: &Pricing, accounts: &mut [&mut Account]) {
    shrink_balloons(pricing, accounts);
    protect(pricing, accounts);
    limit_growth(pricing, accounts);
    limit_fetching(pricing, accounts);
    limit_caches(pricing, accounts);
    set_oom_scores(accounts);
}

/// Shrinks the balloons that trims have left, as the host gets room for their guests.
fn shrink_balloons(pricing: &Pricing, accounts: &mut [&mut Account]) {
    for account in accounts.iter_mut().filter(|account| account.pending.is_none()) {
        let largest = pricing.need.largest_balloon(&account.observed);
        if largest == 0 {
            account.release_balloon(Reason::Fits);
        } else if account.leases.balloon > largest + MIN_GAIN {
            account.leases.balloon = largest;
        }
    }
}

/// Divides the budget into shares, and sets each guest's `memory.low`. Beyond its minimum a guest
/// is protected only if it is under pressure, because protecting one guest pushes reclaim onto the
/// others.
fn protect(pricing: &Pricing, accounts: &mut [&mut Account]) {
    let claims: Vec<_> = accounts.iter().map(|account| claim(pricing, account)).collect();
    // Whatever is charged beyond the guests' own memory, such as cache and zram, is not divided.
    let held: u64 = accounts.iter().map(|account| account.observed.held).sum();
    let divisible = (pricing.need.capacity + held).saturating_sub(pricing.need.charged);
    let level = share::level(divisible, &claims);
    for (account, claim) in accounts.iter_mut().zip(claims) {
        let ceiling = level.map(|level| claim.ceiling(level));
        let demand_with_margin = claim.demand.next_multiple_of(MIN_GAIN) + MIN_GAIN;
        let wanted = ceiling.unwrap_or(u64::MAX).min(demand_with_margin);
        let is_sleeping = account.estimate.activity == Activity::Sleeping;
        let earned = if is_sleeping || !account.is_under_pressure() {
            0
        } else if pricing.treats_as_streaming(account) {
            // The kernel needs some unprotected memory to reclaim, or it ignores protection
            // altogether.
            wanted / 2
        } else {
            // Rounding keeps the lease from changing with every step.
            wanted.next_multiple_of(MIN_GAIN / 4)
        };
        let guaranteed = if account.observed.minimum > 0 { claim.floor } else { 0 };
        account.leases.protection = earned.max(guaranteed);
        account.estimate.ceiling = ceiling;
    }
}

/// A guest's claim on the budget. Its weight is the operator's, scaled by its activity.
fn claim(pricing: &Pricing, account: &Account) -> Claim {
    let factor = match account.estimate.activity {
        Activity::Sleeping => 1.0,
        _ if pricing.treats_as_streaming(account) => ACTIVITY_FACTOR,
        _ => ACTIVITY_FACTOR.powi(2),
    };
    let weight = to_u64(account.weight() * factor);
    Claim { floor: account.observed.floor(), demand: account.demand(), weight }
}

/// Sets `memory.high` for active guests that have recently been offloaded to keep the budget.
///
/// A guest can fault pages in faster than the service moves them out. So such a guest may grow only
/// into what is left of the budget, or up to its share. Beyond that it has to reclaim from itself.
fn limit_growth(pricing: &Pricing, accounts: &mut [&mut Account]) {
    let now = pricing.now;
    let is_limited = |account: &Account| {
        let is_past_job_start = account.is_active() && !account.is_starting(now);
        let was_offloaded = account.budget_offload_at.is_some_and(|then| now < then + HALF_LIFE);
        let can_be_limited = account.observed.takes_limit && pricing.may_swap(account);
        is_past_job_start && was_offloaded && can_be_limited
    };
    let limited_count = accounts.iter().filter(|account| is_limited(account)).count() as u64;
    let unused_budget = pricing.host.budget.saturating_sub(pricing.need.charged);
    for account in accounts {
        let share = account.estimate.ceiling.unwrap_or(account.observed.floor());
        let below_share = share.saturating_sub(account.observed.held);
        let growth = is_limited(account).then(|| below_share.max(unused_budget / limited_count));
        if growth.is_some() && account.leases.growth.is_none() {
            account.decide(Action::Limit, Reason::Budget);
        }
        account.leases.growth = growth;
    }
}

/// Limits what each VMM may fetch from swap. If the host's spare memory cannot hold all that is in
/// swap, the active guests share one half of that memory, and the idle guests the other half.
fn limit_fetching(pricing: &Pricing, accounts: &mut [&mut Account]) {
    let spare = pricing.need.spare();
    let is_in_swap = |account: &Account| account.observed.swapped >= MIN_GAIN / 4;
    let in_swap = || accounts.iter().filter(|account| is_in_swap(account));
    let all_fit = in_swap().map(|account| account.observed.swapped).sum::<u64>() <= spare;
    let active_count = in_swap().filter(|account| account.is_active()).count() as u64;
    let idle_count = in_swap().count() as u64 - active_count;
    for account in accounts {
        account.leases.fetch = if !is_in_swap(account) {
            None
        } else if all_fit {
            // Without a lease a VMM fetches only what it has paged out itself, and not what was
            // offloaded. So an active guest gets a lease even when no limit is needed.
            account.is_active().then(|| account.observed.swapped.next_power_of_two())
        } else {
            let share = spare / 2 / if account.is_active() { active_count } else { idle_count };
            // Each change of a lease wakes the VMM, and a power of two seldom changes.
            Some(if share >= MIN_GAIN { 1 << share.ilog2() } else { 0 })
        };
    }
}

/// Turns drop-behind on in the guests of ebb's init while the host is tight. A job can write faster
/// than the loop reacts, so this must be in force before it starts.
fn limit_caches(pricing: &Pricing, accounts: &mut [&mut Account]) {
    for account in accounts {
        // Each change wakes the guest, so the lease outlasts the reason for it.
        if pricing.need.is_tight() {
            account.drops_behind_until = pricing.now + HALF_LIFE;
        }
        let Observation { has_init, minimum, held, .. } = account.observed;
        let is_within_minimum = minimum > 0 && held <= account.observed.floor();
        account.leases.drops_behind =
            has_init && !is_within_minimum && pricing.now < account.drops_behind_until;
    }
}

/// Leases an OOM score to every guest, unless all the guests rank the same.
fn set_oom_scores(accounts: &mut [&mut Account]) {
    let candidates = accounts.iter().map(|account| {
        let guest = &account.observed;
        let is_within_minimum = guest.minimum > 0 && guest.held <= guest.floor();
        Candidate { weight: guest.weight, is_within_minimum }
    });
    let scores = oom_scores(&candidates.collect::<Vec<_>>());
    let scores_differ = scores.iter().any(|&score| score > 0);
    for (account, score) in accounts.iter_mut().zip(scores) {
        account.leases.oom_score = scores_differ.then_some(score);
    }
}
