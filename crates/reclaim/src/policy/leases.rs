//! What stands between two steps. Each of these is a lease, which a guest's VMM ends unless it is renewed.

use super::offers::Market;
use super::oom::{Standing, oom_scores};
use super::share::{self, Claim};
use super::{Account, Activity, Need, bytes};
use crate::tuning::*;
use crate::{Action, Observation, Reason};

/// One guest's leases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leases {
    /// What a trim has left in its balloon.
    pub balloon: u64,
    /// Its `memory.low`, which steers the kernel's own reclaim towards other guests.
    pub protection: u64,
    /// What it may grow by before its `memory.high` makes it reclaim from itself, or `None` for no limit.
    pub growth: Option<u64>,
    /// The most that its VMM may fetch from swap ahead of its faults, or `None` for no limit.
    pub fetch: Option<u64>,
    /// Its `oom_score_adj`, or `None` to leave that alone.
    pub oom_score: Option<u16>,
}

pub(super) fn update(market: &Market, accounts: &mut [&mut Account]) {
    shrink_balloons(market, accounts);
    protect(market, accounts);
    limit_growth(market, accounts);
    limit_fetching(market, accounts);
    steer_oom_killer(accounts);
}

/// A balloon never keeps a guest from memory that the host has for it.
pub(super) fn largest_balloon(seen: &Observation, need: &Need) -> u64 {
    seen.size.saturating_sub(seen.footprint() + need.room()) / MIN_GAIN * MIN_GAIN
}

fn shrink_balloons(market: &Market, accounts: &mut [&mut Account]) {
    for account in accounts.iter_mut().filter(|account| account.pending.is_none()) {
        let most = largest_balloon(&account.seen, &market.need);
        if most == 0 {
            account.release(Reason::Fits);
        } else if account.leases.balloon > most + MIN_GAIN {
            account.leases.balloon = most;
        }
    }
}

/// Only guests that have shown a need are protected, since one guest's protection is another's loss.
fn protect(market: &Market, accounts: &mut [&mut Account]) {
    let is_streaming = |account: &Account| {
        account.estimate.activity == Activity::Streaming && !market.streamers_count_as_working
    };
    let claim = |account: &&mut Account| {
        let steps = match account.estimate.activity {
            Activity::Sleeping => 0,
            _ if is_streaming(account) => 1,
            _ => 2,
        };
        let weight = bytes(account.weight() * ACTIVITY_FACTOR.powi(steps));
        Claim { floor: account.seen.floor(), demand: account.demand(), weight }
    };
    let claims: Vec<_> = accounts.iter().map(claim).collect();
    let held: u64 = accounts.iter().map(|account| account.seen.held).sum();
    let level =
        share::level((market.need.capacity + held).saturating_sub(market.need.charged), &claims);
    for (account, claim) in accounts.iter_mut().zip(claims) {
        let ceiling = level.map(|level| claim.ceiling(level));
        let wanted =
            ceiling.unwrap_or(u64::MAX).min(claim.demand.next_multiple_of(MIN_GAIN) + MIN_GAIN);
        let amount = match account.estimate.activity {
            _ if !account.has_shown_need() => 0,
            Activity::Sleeping => 0,
            // The kernel needs some unprotected memory to reclaim, or it ignores protection altogether.
            _ if is_streaming(account) => wanted / 2,
            // This is rounded so that it does not change with every step.
            _ => wanted.next_multiple_of(MIN_GAIN / 4),
        };
        account.leases.protection =
            amount.max(if account.seen.minimum > 0 { claim.floor } else { 0 });
        account.estimate.ceiling = ceiling;
    }
}

/// A guest can fault pages in faster than the service moves them out. So those that are being cut may grow only into
/// what is left of the budget, or up to their shares. Beyond that they have to make room themselves.
fn limit_growth(market: &Market, accounts: &mut [&mut Account]) {
    let is_limited = |account: &Account| {
        account.seen.takes_limit && account.is_being_cut(market.now) && market.may_swap(account)
    };
    let count = accounts.iter().filter(|account| is_limited(account)).count() as u64;
    let left = market.host.budget.saturating_sub(market.need.charged);
    for account in accounts {
        let Observation { held, .. } = account.seen;
        let share = account.estimate.ceiling.unwrap_or(account.seen.floor());
        let growth = is_limited(account).then(|| share.saturating_sub(held).max(left / count));
        if growth.is_some() && account.leases.growth.is_none() {
            account.decide(Action::Limit, Reason::Budget, held);
        }
        account.leases.growth = growth;
    }
}

/// The limits add up to no more than the host's spare memory. Guests at work share one half, and the others the rest.
fn limit_fetching(market: &Market, accounts: &mut [&mut Account]) {
    let spare = market.need.spare();
    let in_swap = || accounts.iter().filter(|account| account.seen.swapped >= MIN_GAIN / 4);
    let all_fit = in_swap().map(|account| account.seen.swapped).sum::<u64>() <= spare;
    let counts = [false, true]
        .map(|works| in_swap().filter(|account| account.is_at_work() == works).count() as u64);
    for account in accounts {
        let share = spare / 2 / counts[usize::from(account.is_at_work())].max(1);
        // A power of two seldom changes, and each change wakes the VMM.
        let share = if share >= MIN_GAIN { 1 << share.ilog2() } else { 0 };
        // Without a lease a VMM fetches only what it has paged out itself, so a guest at work always gets one.
        let limit = if all_fit {
            account.is_at_work().then(|| account.seen.swapped.next_power_of_two())
        } else {
            Some(share)
        };
        account.leases.fetch = limit.filter(|_| account.seen.swapped >= MIN_GAIN / 4);
    }
}

fn steer_oom_killer(accounts: &mut [&mut Account]) {
    let standing = |account: &&mut Account| Standing {
        weight: account.seen.weight,
        is_within_minimum: account.seen.minimum > 0 && account.seen.held <= account.seen.floor(),
    };
    let scores = oom_scores(&accounts.iter().map(standing).collect::<Vec<_>>());
    let is_steering = scores.iter().any(|&score| score > 0);
    for (account, score) in accounts.iter_mut().zip(scores) {
        account.leases.oom_score = is_steering.then_some(score);
    }
}
