//! Step 1, the need: how much memory the host wants back.

use std::time::Duration;

use super::account::Account;
use super::math::{decay, to_u64};
use crate::tuning::*;
use crate::{HostState, Observation};

/// The host's need at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Need {
    /// What the guests may cost: the budget less its reserve, or their cgroup's limit if that is
    /// lower.
    pub capacity: u64,
    /// What the guests cost, without the shared cache that is left to the kernel.
    pub charged: u64,
    /// What the host wants free for the next jobs.
    pub headroom: u64,
    /// What has to be reclaimed to free the headroom.
    pub bytes: u64,
    /// The part of `bytes` by which the guests exceed the budget less its reserve. It is reclaimed
    /// at any price.
    pub deficit: u64,
    /// The host's page cache that exceeds its allowance in the budget, and that can be dropped
    /// because no two guests share it.
    pub(super) droppable_cache: u64,
    /// The rest of the cache beyond that allowance. Guests share it, and it is not in `charged`.
    shared_cache: u64,
}

impl Need {
    /// Whether twice the headroom is free, so that the host is unlikely to need memory soon.
    pub fn is_far_off(&self) -> bool {
        self.spare() >= self.headroom
    }

    /// Whether jobs that use up the headroom would push out memory that guests share, or worse.
    pub(super) fn is_tight(&self) -> bool {
        self.charged + self.shared_cache + self.headroom > self.capacity
    }

    /// How much the guests can grow without using any of the headroom.
    pub(super) fn spare(&self) -> u64 {
        self.capacity.saturating_sub(self.charged + self.headroom)
    }

    /// The most that may stay in a guest's balloon. A larger balloon would keep the guest from
    /// memory that the host has room for.
    pub(super) fn largest_balloon(&self, guest: &Observation) -> u64 {
        let room = self.capacity.saturating_sub(self.charged);
        guest.size.saturating_sub(guest.footprint() + room) / MIN_GAIN * MIN_GAIN
    }
}

/// Calculates the host's need, and adds the guests' present cost to `growth`.
pub(super) fn assess(
    now: Duration,
    host: &HostState,
    accounts: &[&mut Account],
    growth: &mut GrowthTracker,
) -> Need {
    // The budget has an allowance for the host's page cache. Cache beyond that is dropped if it
    // belongs to one guest, and is left to the kernel if guests share it.
    let kept_cache = host.cache.min(host.budget / SHARE_DIVISOR);
    let unshared_cache = accounts.iter().map(|account| account.observed.cache).sum();
    let droppable_cache = (host.cache - kept_cache).min(unshared_cache);
    // Memory that does not compress fills zram as fast as it leaves the guests. Without this cap,
    // reclaim would go on until the guests had nothing left.
    let pool = host.pool.min(host.budget / 2);
    let charged =
        host.charged.saturating_sub(host.cache + host.pool) + kept_cache + droppable_cache + pool;

    let target = host.budget - host.budget / RESERVE_DIVISOR;
    let capacity = host.limit.map_or(target, |limit| target.min(limit.saturating_add(pool)));
    // Only the budget can cause a deficit, because the kernel enforces a cgroup's limit by itself.
    let deficit = charged.saturating_sub(target);

    let has_new_guest = accounts.iter().any(|account| account.is_new(now));
    let recent_low = growth.record(now, charged, has_new_guest);
    let headroom = growth.peak().clamp(capacity / RESERVE_DIVISOR, capacity / 2);

    // The headroom is meant for jobs that have just started, so the recent growth of active guests
    // adds no need yet.
    let active = accounts.iter().filter(|account| account.is_active());
    let held_by_active = active.map(|account| account.observed.held).sum();
    let baseline = recent_low.max(charged.saturating_sub(held_by_active));
    let bytes = (baseline + headroom).saturating_sub(capacity).max(deficit);
    let shared_cache = host.cache - kept_cache - droppable_cache;
    Need { capacity, charged, headroom, bytes, deficit, droppable_cache, shared_cache }
}

/// Measures how much the guests grow when jobs start, which is the headroom that the host wants.
#[derive(Debug, Default)]
pub(super) struct GrowthTracker {
    /// The least that the guests have cost in the previous period of [`REACTION_TIME`], and in the
    /// present one.
    lows: Option<[u64; 2]>,
    period_start: Duration,
    /// The largest rise above those lows while no guest was new. It decays slowly.
    peak_of_jobs: f64,
    /// The largest rise of any kind. It decays fast, because many guests boot together when their
    /// host starts, and that is not repeated.
    peak_with_boots: f64,
    recorded_at: Duration,
}

impl GrowthTracker {
    /// Records what the guests cost, and returns the least that they have cost recently.
    fn record(&mut self, now: Duration, charged: u64, has_new_guest: bool) -> u64 {
        // The service finds running guests just after its own start, and that is not growth.
        if now < SETTLE_TIME {
            self.lows = None;
        }
        let [previous, present] = self.lows.get_or_insert([charged; 2]);
        if now >= self.period_start + REACTION_TIME {
            *previous = *present;
            *present = charged;
            self.period_start = now;
        }
        *present = charged.min(*present);
        let low = (*previous).min(*present);

        let rise = (charged - low) as f64;
        let elapsed = now - self.recorded_at;
        self.peak_with_boots = decay(self.peak_with_boots, elapsed, HALF_LIFE).max(rise);
        self.peak_of_jobs = decay(self.peak_of_jobs, elapsed, LONG_MEMORY);
        if !has_new_guest {
            self.peak_of_jobs = self.peak_of_jobs.max(rise);
        }
        self.recorded_at = now;
        low
    }

    fn peak(&self) -> u64 {
        to_u64(self.peak_of_jobs.max(self.peak_with_boots))
    }
}
