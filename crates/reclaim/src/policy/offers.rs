//! Step 2, the offers: what each guest could give, and at what price.
//!
//! A price is in seconds for each byte that the host gains. It is the CPU time to take the byte,
//! plus the time to get it back multiplied by a risk. The risk is the chance that the guest needs
//! the byte again, multiplied by the guest's urgency, which follows from its activity and its
//! weight.

use std::time::Duration;

use super::account::{Account, Activity, Trimmable};
use super::chance;
use super::costs::Costs;
use super::math::to_u64;
use super::need::Need;
use crate::tuning::*;
use crate::{Action, HostState, Observation, Reason};

/// One way in which a guest could give memory.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// How the memory would be taken.
    pub action: Action,
    /// What the guest would lose.
    pub bytes: u64,
    /// The whole price, in seconds for each byte that the host gains.
    pub price: f64,
    /// The part of the price that is the CPU time to take the memory.
    pub cpu_price: f64,
    /// The chance that the guest needs the memory again soon.
    pub chance: f64,
    /// Whether the offer may be taken for headroom, and not only to keep the budget.
    pub is_for_headroom: bool,
    /// The bytes that the action has to process, which can differ from what it frees.
    pub(super) work: u64,
    /// The CPU seconds for each byte of `work`.
    pub(super) cost: f64,
}

/// The state of the whole host at one step: all that a price depends on, other than the guest.
#[derive(Debug, Default)]
pub(super) struct Pricing {
    pub now: Duration,
    pub host: HostState,
    pub need: Need,
    pub costs: Costs,
    mean_weight: f64,
    /// What the active guests hold for each unit of their weight.
    held_per_weight: f64,
    /// The fraction of swapped memory that leaves the host's RAM. zram keeps the rest.
    swap_yield: f64,
    /// Whether an active guest overflows the budget without being classed as streaming.
    has_working_overflow: bool,
}

impl Pricing {
    pub fn new(
        now: Duration,
        host: HostState,
        need: Need,
        costs: Costs,
        accounts: &[&mut Account],
    ) -> Self {
        let active = || accounts.iter().filter(|account| account.is_active());
        let total_weight: f64 = accounts.iter().map(|account| account.weight()).sum();
        let active_weight: f64 = active().map(|account| account.weight()).sum();
        let held_by_active: u64 = active().map(|account| account.observed.held).sum();
        let swapped: u64 = accounts.iter().map(|account| account.observed.swapped).sum();
        Self {
            now,
            host,
            need,
            costs,
            mean_weight: total_weight / accounts.len() as f64,
            held_per_weight: held_by_active as f64 / active_weight.max(1.0),
            // zram's first few pages take up more room than they save, so the divisor has a
            // minimum.
            swap_yield: 1.0 - host.pool.min(swapped) as f64 / swapped.max(MIN_GAIN) as f64,
            has_working_overflow: active().any(|account| {
                account.overflows(need.capacity) && account.estimate.activity == Activity::Working
            }),
        }
    }

    /// Whether a guest gets the lower priority of a streaming guest.
    ///
    /// No guest does while a working guest overflows the budget too. A guest that holds less has
    /// fewer of its refaults activated. So of two guests with the same workload, the one with the
    /// lower weight could be classed as streaming, and would then lose even more.
    pub fn treats_as_streaming(&self, account: &Account) -> bool {
        account.estimate.activity == Activity::Streaming && !self.has_working_overflow
    }

    /// Whether the guest can go to swap, and the host would gain memory by that.
    pub fn may_swap(&self, account: &Account) -> bool {
        let obstacle = self.host.swap.obstacle().or(account.observed.swap_obstacle);
        obstacle.is_none() && self.swap_yield > 0.0
    }

    /// Why none of a guest's memory can go to swap, for the operator.
    pub fn swap_obstacle(&self, account: &Account) -> Option<Reason> {
        let guest = &account.observed;
        let is_at_minimum = guest.minimum > 0 && guest.held < guest.floor() + MIN_GAIN;
        let obstacle = self.host.swap.obstacle().or(guest.swap_obstacle);
        obstacle.or(is_at_minimum.then_some(Reason::Minimum))
    }

    /// All that the host could take from a guest, unsorted.
    pub fn offers(&self, account: &Account) -> Vec<Offer> {
        let guest = &account.observed;
        let cache = guest.cache.min(self.need.droppable_cache);
        let cache_chance =
            if account.is_active() { chance::of_swapped_memory(account) } else { LEAST_CHANCE };
        let lazy_chance = chance::of_free_memory(account);
        let trims = [self.free_trim_offer(account), self.cache_trim_offer(account)];
        let trimmable = trims.iter().flatten().map(|trim| trim.bytes).max().unwrap_or(0);
        let others = [
            self.offer(account, Action::DropLazy, guest.lazy, guest.lazy, lazy_chance),
            self.offer(account, Action::DropCache, cache, cache, cache_chance),
            self.swap_offer(account, trimmable),
        ];
        trims.into_iter().chain(others).flatten().collect()
    }

    /// The offer of a guest's unreported free memory, which a small balloon takes.
    fn free_trim_offer(&self, account: &Account) -> Option<Offer> {
        let guest = &account.observed;
        let free = account.trimmable().free;
        // Some of a guest's free pages are out of the balloon's reach, and their number varies. So
        // a small amount is not offered.
        if !guest.takes_orders || free < 2 * MIN_GAIN {
            return None;
        }
        let gain = self.trim_gain(guest, free);
        let chance = chance::of_free_memory(account);
        self.offer(account, Action::TrimFree, gain, guest.unreported_free(), chance)
    }

    /// The offer of a guest's page cache, together with its unreported free memory.
    fn cache_trim_offer(&self, account: &Account) -> Option<Offer> {
        let guest = &account.observed;
        let balloon = guest.balloon.filter(|_| guest.takes_orders)?;
        let may_swap = self.may_swap(account);
        let Trimmable { free, with_cache: mut total } = account.trimmable();
        // What a small balloon has missed may be out of any balloon's reach. Swap is the surer way
        // to get it, so a trim offers it only where the guest cannot go to swap.
        if !may_swap {
            total = (total + account.leftover.missed_by_small_balloon()).min(balloon.room());
        }
        // ebb's init drops the whole cache. Only the balloon can stop at an amount or at a minimum.
        let uses_init = guest.has_init && guest.minimum == 0 && !account.is_active();
        let action = if uses_init { Action::TrimByInit } else { Action::Trim };
        let work = if uses_init { total } else { balloon.room() };
        // The balloon writes to the kernel's record of every free page, which a clone has shared.
        let records =
            if guest.has_init && !uses_init { guest.size / PAGES_PER_RECORD_PAGE } else { 0 };
        let gain = self.trim_gain(guest, total).saturating_sub(records);
        let mut offer = self.offer(account, action, gain, work, chance::of_page_cache(account))?;
        offer.is_for_headroom &= !account.is_active();

        // The balloon has to take all of the guest's free memory before any cache. For a small
        // cache that costs much more than swapping the cache would.
        let cache = (total - free).saturating_sub(records);
        let cost_limit = ACTIVITY_FACTOR
            * self.costs.estimate(Action::Park)
            * self.trim_gain(guest, cache) as f64;
        let is_worthwhile = !may_swap || offer.cost * work as f64 <= cost_limit;
        (cache >= MIN_GAIN && is_worthwhile).then_some(offer)
    }

    /// The host memory that a trim of `amount` would free. Any part that the kernel has already
    /// swapped out still frees its place in zram.
    fn trim_gain(&self, guest: &Observation, amount: u64) -> u64 {
        let resident = amount.min(guest.above_floor());
        let swapped = if guest.minimum == 0 { (amount - resident).min(guest.swapped) } else { 0 };
        resident + to_u64(swapped as f64 * (1.0 - self.swap_yield))
    }

    /// The offer to move a guest's memory to swap. `trimmable` is what a trim could drop instead.
    ///
    /// An active guest is offloaded, because the kernel knows its coldest pages. An idle guest is
    /// parked, because its VMM can cancel a park. If a park has failed, an offload is the last
    /// resort.
    fn swap_offer(&self, account: &Account, trimmable: u64) -> Option<Offer> {
        if !self.may_swap(account) {
            return None;
        }
        let guest = &account.observed;
        let is_idle = !account.is_active();
        let is_blocked = |action| account.cooldowns.blocks(self.now, action);

        // An idle guest's swap cache is already on disk, so it is offered first and costs nothing.
        // The kernel may take mapped pages in its place, so the floor applies to the two together.
        let above_floor = (guest.held + guest.swap_cache).saturating_sub(guest.floor());
        let swap_cache = guest.swap_cache.min(above_floor);
        if is_idle && swap_cache >= MIN_GAIN && !is_blocked(Action::Offload) {
            return self.offer(account, Action::Offload, swap_cache, 0, 0.0);
        }

        // Pages that a trim could have dropped refault needlessly as soon as the guest reuses them.
        let trimmable_fraction = trimmable as f64 / guest.held.max(1) as f64;
        let chance = chance::of_swapped_memory(account).max(trimmable_fraction).min(1.0);
        let (action, chance) = if is_idle && is_blocked(Action::Park) {
            (Action::Offload, 1.0)
        } else if is_idle && guest.takes_orders {
            (Action::Park, chance)
        } else {
            (Action::Offload, chance)
        };
        let bytes = guest.above_floor().min(self.host.swap.room());
        let mut offer = self.offer(account, action, bytes, bytes, chance)?;
        // `memory.reclaim` cannot be told to leave a cgroup's page cache alone, so an offload may
        // evict an image that other guests use.
        offer.is_for_headroom &= action == Action::Park || !guest.has_shared_cache;
        Some(offer)
    }

    /// Prices an offer of `bytes`, for which the action has to process `work` bytes. Returns `None`
    /// if the offer is too small, or the action is cooling down.
    fn offer(
        &self,
        account: &Account,
        action: Action,
        bytes: u64,
        work: u64,
        chance: f64,
    ) -> Option<Offer> {
        // An offload may be smaller than other actions, because keeping the budget may take the
        // last of the swap, or the last of a guest's memory above its minimum.
        let least = if action == Action::Offload { MIN_GAIN / 4 } else { MIN_GAIN };
        if bytes < least || account.cooldowns.blocks(self.now, action) {
            return None;
        }
        let own_cost = account.trim_costs.measured_or_similar(action);
        let cost = own_cost.unwrap_or(self.costs.estimate(action));
        let gain = bytes as f64 * if action.uses_swap() { self.swap_yield } else { 1.0 };
        let cpu_price = cost * work as f64 / gain;

        let urgency = self.urgency(account);
        // A guest fills its balloon with its own CPU time, which delays its job.
        let job_delay =
            if action.is_trim() && account.is_active() { cpu_price * urgency } else { 0.0 };
        // Free memory comes back by a minor fault, which costs about as much as taking it did.
        let is_free_memory = matches!(action, Action::DropLazy | Action::TrimFree);
        let return_cost = if is_free_memory { cost } else { self.swap_in_cost() };
        let risk = chance * urgency;
        let price = cpu_price + job_delay + risk * return_cost;
        let is_for_headroom = risk <= MAX_RISK;
        Some(Offer { action, bytes, price, cpu_price, chance, is_for_headroom, work, cost })
    }

    /// The seconds that it takes to get a byte back from swap: about the CPU time of swapping it
    /// out, plus the wait for the device.
    fn swap_in_cost(&self) -> f64 {
        self.costs.estimate(Action::Park) + self.host.swap.latency.as_secs_f64() / PAGE_SIZE as f64
    }

    /// How many seconds of the host's CPU time one second of this guest's stall is worth.
    ///
    /// An active guest's urgency falls as it holds more. So guests that need all their memory end
    /// up with shares in proportion to their weights.
    fn urgency(&self, account: &Account) -> f64 {
        if account.is_active() {
            let fair_share = account.weight() * self.held_per_weight;
            let is_streaming = self.treats_as_streaming(account);
            let factor = if is_streaming { ACTIVITY_FACTOR } else { ACTIVITY_FACTOR.powi(2) };
            fair_share / account.observed.held.max(1) as f64 * factor
        } else {
            let is_sleeping = account.estimate.activity == Activity::Sleeping;
            let factor = if is_sleeping { 1.0 } else { ACTIVITY_FACTOR };
            account.weight() / self.mean_weight * factor
        }
    }
}

/// Guesses how much free memory is out of a balloon's reach in each guest that has not been
/// trimmed.
///
/// Every Linux guest keeps some such memory, and the own memory of a VMM other than ebb looks the
/// same. The guess is the least that a trim has left in any other guest.
pub(super) fn guess_leftovers(accounts: &mut [&mut Account]) {
    let measured = accounts.iter().filter(|account| account.leftover.is_measured);
    let least = measured.map(|account| account.leftover.free).min().unwrap_or(0);
    for account in accounts.iter_mut().filter(|account| !account.leftover.is_measured) {
        account.leftover.free = least.min(account.observed.size / RESERVE_DIVISOR);
    }
}
