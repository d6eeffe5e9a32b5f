//! How much memory the host wants back.

use std::time::Duration;

use super::{Account, bytes, faded};
use crate::HostState;
use crate::tuning::*;

/// The host's need at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Need {
    /// What the guests may cost: the budget less its reserve, or their cgroup's limit if that is lower.
    pub capacity: u64,
    /// What they cost, without the shared cache that is left to the kernel.
    pub charged: u64,
    /// What the host wants free for the next jobs.
    pub headroom: u64,
    /// What has to be taken back for that.
    pub bytes: u64,
    /// The part of that by which the guests are over the budget. It is taken at any price.
    pub deficit: u64,
    /// The host's page cache that the guests do not make room for, and that can be dropped.
    pub(super) spare_cache: u64,
}

impl Need {
    /// Whether the headroom is free twice over, so that no need is near.
    pub fn is_far_off(&self) -> bool {
        self.spare() >= self.headroom
    }

    /// What the guests could take on within the budget.
    pub(super) fn room(&self) -> u64 {
        self.capacity.saturating_sub(self.charged)
    }

    /// What the guests could take on without eating into the headroom.
    pub(super) fn spare(&self) -> u64 {
        self.capacity.saturating_sub(self.charged + self.headroom)
    }
}

/// Measures how fast the guests grow when jobs start.
#[derive(Debug, Default)]
pub(super) struct Surge {
    /// The least that they have cost in the last period of [`REACTION_TIME`], and in this one.
    lows: Option<[u64; 2]>,
    period_start: Duration,
    /// The largest rise above that among guests that were there already, which fades slowly.
    of_jobs: f64,
    /// The same with new guests. Many start together when their host does, and not again, so this fades fast.
    of_any: f64,
    at: Duration,
}

impl Surge {
    pub fn need(&mut self, now: Duration, host: &HostState, accounts: &[&mut Account]) -> Need {
        // The guests make room for some cache. More is dropped if it is one guest's, and is left to the kernel if not.
        let kept_cache = host.cache.min(host.budget / SHARE_DIVISOR);
        let unshared = accounts.iter().map(|account| account.seen.cache).sum();
        let spare_cache = (host.cache - kept_cache).min(unshared);
        // Memory that does not compress fills zram as fast as it leaves the guests, which would be left with nothing.
        let pool = host.pool.min(host.budget / 2);
        let charged =
            host.charged.saturating_sub(host.cache + host.pool) + kept_cache + spare_cache + pool;

        let aim = host.budget - host.budget / RESERVE_DIVISOR;
        let capacity = host.limit.map_or(aim, |limit| aim.min(limit.saturating_add(pool)));
        // The guests that the service finds at its start have not grown.
        if now < SETTLE_TIME {
            self.lows = None;
        }
        let level = self.follow(now, charged, accounts.iter().any(|account| account.is_new(now)));
        let headroom =
            bytes(self.of_jobs.max(self.of_any)).clamp(capacity / RESERVE_DIVISOR, capacity / 2);
        // The kernel keeps a limit by itself.
        let deficit = charged.saturating_sub(aim);
        // Jobs that have just started are using the headroom as it was meant to be used, so they add no need yet.
        let at_work = accounts.iter().filter(|account| account.is_at_work());
        let level =
            level.max(charged.saturating_sub(at_work.map(|account| account.seen.held).sum()));
        let bytes = (level + headroom).saturating_sub(capacity).max(deficit);
        Need { capacity, charged, headroom, bytes, deficit, spare_cache }
    }

    /// Returns the least that the guests have cost lately.
    fn follow(&mut self, now: Duration, charged: u64, has_new_guest: bool) -> u64 {
        let [earlier, present] = self.lows.get_or_insert([charged; 2]);
        if now >= self.period_start + REACTION_TIME {
            *earlier = *present;
            *present = charged;
            self.period_start = now;
        }
        *present = charged.min(*present);
        let level = (*earlier).min(*present);
        let rise = (charged - level) as f64;
        let time = now - self.at;
        self.of_any = faded(self.of_any, time, HALF_LIFE).max(rise);
        self.of_jobs = faded(self.of_jobs, time, LONG_MEMORY);
        if !has_new_guest {
            self.of_jobs = self.of_jobs.max(rise);
        }
        self.at = now;
        level
    }
}
