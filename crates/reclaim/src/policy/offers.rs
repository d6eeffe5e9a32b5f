//! What each guest could give, and at what price.
//!
//! A price is in seconds for each byte that the host gains. It is the CPU time to take the byte, plus the time to get it
//! back multiplied by a risk. The risk is the chance that it comes back, scaled by the guest's activity and its weight.

use std::time::Duration;

use strum::EnumCount;

use super::{Account, Activity, Need, Settings, bytes};
use crate::mechanisms::Order;
use crate::tuning::*;
use crate::{Action, HostState, Reason};

/// One way in which a guest could give memory.
#[derive(Clone, Copy, Debug)]
pub struct Offer {
    /// How it would be taken.
    pub action: Action,
    /// What the guest would lose.
    pub bytes: u64,
    /// The whole price.
    pub price: f64,
    /// The part of that which is the host's CPU time.
    pub cpu_price: f64,
    /// The chance that the guest needs the memory again soon.
    pub chance: f64,
    /// Whether it may be taken for headroom, and not only to keep the budget.
    pub is_for_headroom: bool,
    /// The bytes that the action has to go through, and the CPU seconds for each.
    pub(super) work: u64,
    pub(super) cost: f64,
}

/// The CPU seconds that each action has taken for each byte that it went through.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Costs([Option<f64>; Action::COUNT]);

impl Costs {
    pub fn measured(&self, action: Action) -> Option<f64> {
        self.0[action as usize]
    }

    /// Until an action has been measured, the one that does most of the same work stands in for it.
    fn known(&self, action: Action) -> Option<f64> {
        self.measured(action).or(match action {
            Action::Offload => self.measured(Action::Park),
            Action::Park => self.measured(Action::Offload),
            Action::Trim => self.measured(Action::TrimFree),
            _ => None,
        })
    }

    pub fn get(&self, action: Action) -> f64 {
        let guess = if action.uses_swap() { FIRST_SWAP_COST } else { FIRST_DROP_COST };
        self.known(action).unwrap_or(guess)
    }

    /// The geometric mean keeps one odd order, or one slow guest, from moving a cost far.
    pub fn learn(&mut self, action: Action, cost: f64) {
        let known = &mut self.0[action as usize];
        *known = Some(known.map_or(cost, |known| (known * cost).sqrt()));
    }
}

/// All that a price depends on, other than the guest itself.
#[derive(Debug, Default)]
pub(super) struct Market {
    pub now: Duration,
    pub host: HostState,
    pub need: Need,
    pub costs: Costs,
    mean_weight: f64,
    /// What the guests that are at work hold for each unit of their weight.
    held_per_weight: f64,
    /// The part of what goes to swap that leaves the host's memory. zram keeps the rest.
    swap_yield: f64,
    /// A guest that holds less has fewer of its refaults activated. So of two alike that both overflow the budget, the
    /// one with the lower weight could pass for a streamer, and would then lose even more.
    pub streamers_count_as_working: bool,
}

impl Market {
    pub fn new(
        now: Duration,
        host: HostState,
        need: Need,
        costs: Costs,
        accounts: &[&mut Account],
    ) -> Self {
        let at_work = || accounts.iter().filter(|account| account.is_at_work());
        let weights: f64 = accounts.iter().map(|account| account.weight()).sum();
        let held: u64 = at_work().map(|account| account.seen.held).sum();
        let swapped: u64 = accounts.iter().map(|account| account.seen.swapped).sum();
        let works_in_overflow = |account: &&&mut Account| {
            account.overflows(need.capacity) && account.estimate.activity == Activity::Working
        };
        Self {
            now,
            host,
            need,
            costs,
            mean_weight: weights / accounts.len() as f64,
            held_per_weight: held as f64
                / at_work().map(|account| account.weight()).sum::<f64>().max(1.0),
            // zram's first few pages take up more room than they save.
            swap_yield: 1.0 - host.pool.min(swapped) as f64 / swapped.max(MIN_GAIN) as f64,
            streamers_count_as_working: at_work().any(|account| works_in_overflow(&account)),
        }
    }

    /// The seconds that it takes to get a byte back from swap: about its way out, and the wait for the device.
    pub fn return_cost(&self) -> f64 {
        self.costs.get(Action::Park) + self.host.swap.latency.as_secs_f64() / 4096.0
    }

    /// Why none of a guest can go to swap.
    pub fn swap_obstacle(&self, account: &Account) -> Option<Reason> {
        let seen = &account.seen;
        let is_at_minimum = seen.minimum > 0 && seen.held < seen.floor() + MIN_GAIN;
        self.host
            .swap
            .obstacle()
            .or(seen.swap_obstacle)
            .or(is_at_minimum.then_some(Reason::Minimum))
    }

    /// What a guest's stall counts for, against the same time of the host's CPU. For guests that are at work it falls
    /// as they hold more, so that those which need all their memory end up with shares in proportion to their weights.
    fn urgency(&self, account: &Account) -> f64 {
        let is_streaming =
            account.estimate.activity == Activity::Streaming && !self.streamers_count_as_working;
        if account.is_at_work() {
            let share = account.weight() * self.held_per_weight / account.seen.held.max(1) as f64;
            share * if is_streaming { ACTIVITY_FACTOR } else { ACTIVITY_FACTOR.powi(2) }
        } else {
            let is_sleeping = account.estimate.activity == Activity::Sleeping;
            account.weight() / self.mean_weight * if is_sleeping { 1.0 } else { ACTIVITY_FACTOR }
        }
    }

    /// What the host could take from a guest, in no order.
    pub fn offers(&self, account: &Account) -> Vec<Offer> {
        let seen = &account.seen;
        let is_at_work = account.is_at_work();
        let cache = seen.cache.min(self.need.spare_cache);
        let cache_chance = if is_at_work { account.chance_from_swap() } else { LEAST_CHANCE };
        let trims = self.trims(account);
        // What a trim could have dropped comes back from swap for nothing, as soon as the guest reuses those pages.
        let stale = trims.iter().flatten().map(|trim| trim.bytes).max().unwrap_or(0);
        let others = [
            self.offer(account, Action::DropLazy, seen.lazy, seen.lazy, account.chance_of_unused()),
            self.offer(account, Action::DropCache, cache, cache, cache_chance),
            self.swapping(account, stale),
        ];
        trims.into_iter().chain(others).flatten().collect()
    }

    /// An offer of `bytes`, for which the action has to go through `work`. It is `None` if it is not worth making.
    fn offer(
        &self,
        account: &Account,
        action: Action,
        bytes: u64,
        work: u64,
        chance: f64,
    ) -> Option<Offer> {
        let cost = account.own_costs.known(action).unwrap_or(self.costs.get(action));
        let gain = bytes as f64 * if action.uses_swap() { self.swap_yield } else { 1.0 };
        let cpu_price = cost * work as f64 / gain;
        // Free memory comes back as a minor fault, which costs about what taking it did.
        let is_free = matches!(action, Action::DropLazy | Action::TrimFree);
        let urgency = self.urgency(account);
        let risk = chance * urgency;
        // The guest fills its balloon itself, with CPU time that its job then lacks.
        let delay =
            if action.is_trim() && account.is_at_work() { cpu_price * urgency } else { 0.0 };
        let price = cpu_price + delay + risk * if is_free { cost } else { self.return_cost() };
        // The last of swap, or of a guest above its minimum, may still be needed to keep the budget.
        let least = if action == Action::Offload { MIN_GAIN / 4 } else { MIN_GAIN };
        let is_for_headroom = risk <= MAX_RISK;
        (bytes >= least && !account.is_resting(self.now, action)).then_some(Offer {
            action,
            bytes,
            price,
            cpu_price,
            chance,
            is_for_headroom,
            work,
            cost,
        })
    }

    pub fn may_swap(&self, account: &Account) -> bool {
        self.host.swap.obstacle().or(account.seen.swap_obstacle).is_none() && self.swap_yield > 0.0
    }

    /// The offers of a guest's unreported free memory, and of that together with its page cache.
    fn trims(&self, account: &Account) -> [Option<Offer>; 2] {
        let seen = &account.seen;
        let is_at_work = account.is_at_work();
        let Some(balloon) = seen.balloon.filter(|_| seen.takes_orders) else { return [None; 2] };
        // What the kernel has swapped out already is still worth its place in zram.
        let gain = |amount: u64| {
            let swapped = if seen.minimum == 0 {
                amount.saturating_sub(seen.above_floor()).min(seen.swapped)
            } else {
                0
            };
            amount.min(seen.above_floor()) + bytes(swapped as f64 * (1.0 - self.swap_yield))
        };
        let (free, mut all) = account.trimmable();
        // What a small balloon has missed may be out of any balloon's reach, so swap is the surer way for that.
        if !self.may_swap(account) {
            all = (all + account.missed()).min(balloon.room());
        }
        let shallow = self.offer(
            account,
            Action::TrimFree,
            gain(free),
            account.unused(),
            account.chance_of_unused(),
        );
        // An init drops all the cache, and only the balloon can stop at an amount or at a minimum.
        let (action, work) = if seen.has_init && seen.minimum == 0 && !is_at_work {
            (Action::TrimByInit, all)
        } else {
            (Action::Trim, balloon.room())
        };
        // The balloon has to take all free memory first, which a small cache does not repay.
        let repays = |deep: &Offer| {
            let worth = ACTIVITY_FACTOR * self.costs.get(Action::Park) * gain(all - free) as f64;
            all - free >= MIN_GAIN && (!self.may_swap(account) || deep.cost * work as f64 <= worth)
        };
        let deep =
            self.offer(account, action, gain(all), work, account.chance_of_cache()).filter(repays);
        [
            // Some of a guest's free pages are out of the balloon's reach, and their number varies.
            shallow.filter(|_| free >= 2 * MIN_GAIN),
            deep.map(|deep| Offer { is_for_headroom: deep.is_for_headroom && !is_at_work, ..deep }),
        ]
    }

    /// A guest at work is offloaded, since the kernel knows its coldest pages. An idle one is parked, since its VMM
    /// can cancel that. If that has failed, an offload is the last resort.
    fn swapping(&self, account: &Account, stale: u64) -> Option<Offer> {
        let seen = &account.seen;
        let is_idle = !account.is_at_work();
        let is_resting = |action| account.is_resting(self.now, action);
        if !self.may_swap(account) {
            return None;
        }
        // The kernel may take mapped pages in place of the swap cache, so the floor is kept for the two together.
        let cached =
            seen.swap_cache.min((seen.held + seen.swap_cache).saturating_sub(seen.floor()));
        if is_idle && cached >= MIN_GAIN && !is_resting(Action::Offload) {
            return self.offer(account, Action::Offload, cached, 0, 0.0);
        }
        let size = seen.above_floor().min(self.host.swap.room());
        let chance =
            account.chance_from_swap().max(stale as f64 / seen.held.max(1) as f64).min(1.0);
        let (action, chance) = match (is_idle, seen.takes_orders) {
            (true, _) if is_resting(Action::Park) => (Action::Offload, 1.0),
            (true, true) => (Action::Park, chance),
            _ => (Action::Offload, chance),
        };
        let mut offer = self.offer(account, action, size, size, chance)?;
        // Reclaim from a cgroup cannot be told to leave its page cache alone.
        offer.is_for_headroom &= action == Action::Park || !seen.has_shared_cache;
        Some(offer)
    }
}

impl Account {
    /// What can be had of an offer after the order in progress. The price of a guest at work rises as it shrinks, so it
    /// is the cheapest only down to its share.
    pub(super) fn rest_of(&self, offer: &Offer, reason: Reason) -> u64 {
        let share = self.estimate.ceiling.filter(|_| self.is_at_work() && reason == Reason::Budget);
        let bytes = offer.bytes.min(self.seen.held.saturating_sub(share.unwrap_or(0)));
        bytes.saturating_sub(self.pending.map_or(0, |pending| pending.gain))
    }

    /// The order that takes `wanted` from an offer, or as much of that as one order should. Also returns its gain.
    pub(super) fn order_for(
        &self,
        offer: &Offer,
        reason: Reason,
        wanted: u64,
        settings: &Settings,
    ) -> (Order, u64) {
        let seen = &self.seen;
        let is_at_work = self.is_at_work();
        let mut gain = offer.bytes;
        if !offer.action.is_trim() && offer.action != Action::DropLazy {
            let mut slice = bytes(SLICE.as_secs_f64() / offer.cost);
            // A remainder that is too small for an offer of its own goes with the last slice.
            if settings.is_dry_run || offer.bytes.saturating_sub(slice) < MIN_GAIN {
                slice = offer.bytes;
            }
            // A step that finds the working set has to be small, and more so when there is no hurry.
            let steps = if reason == Reason::Budget {
                SHARE_DIVISOR
            } else {
                SHARE_DIVISOR * SHARE_DIVISOR / 2
            };
            let step = if is_at_work && offer.action == Action::Offload {
                seen.held / steps
            } else {
                u64::MAX
            };
            let least = if is_at_work { MIN_GAIN / 4 } else { MIN_GAIN };
            gain = gain.min(wanted.min(slice).min(step).max(least));
        }
        // Left in the balloon, scattered free pages stay out of the next job, which then gets whole huge pages.
        let actual = seen.balloon.map_or(0, |balloon| balloon.actual);
        let mut keep_bytes =
            (actual + self.unused()).min(seen.size / SHARE_DIVISOR).max(self.leases.balloon);
        let bytes = match offer.action {
            Action::TrimFree => offer.work,
            // A guest at work would fill its cache again at once, so the whole balloon stays.
            Action::Trim if is_at_work => {
                gain = gain.min(wanted.max(MIN_GAIN));
                keep_bytes = seen.size;
                gain
            }
            Action::Trim | Action::TrimByInit => u64::MAX,
            _ => gain,
        };
        let idle = if reason == Reason::Idle {
            settings.reclaim_idle
        } else {
            (!is_at_work).then_some(SETTLE_TIME)
        };
        let order = Order {
            action: offer.action,
            bytes,
            floor_bytes: if seen.minimum > 0 { seen.floor() } else { 0 },
            keep_bytes,
            idle_ms: idle.map(|idle| idle.as_millis().try_into().unwrap_or(u64::MAX)),
            may_swap: false,
        };
        (order, gain)
    }
}
