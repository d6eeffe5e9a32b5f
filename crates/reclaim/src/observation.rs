//! What the policy is told.

use std::time::Duration;

use ebb_stats::GuestStats;

use crate::Reason;
use crate::tuning::*;

/// One guest at one moment. All but [`Self::balloon`] is measured by the host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    /// Its configured size.
    pub size: u64,
    /// The least that it is to be left.
    pub minimum: u64,
    /// Its share of a tight budget.
    pub weight: u32,
    /// Host memory that its process holds.
    pub held: u64,
    /// The part of that which is lazily freed, and can be dropped on request.
    pub lazy: u64,
    /// What it has in the host's swap.
    pub swapped: u64,
    /// The part of that which the host's kernel has written to a disk, but still holds.
    pub swap_cache: u64,
    /// The host's page cache of files that only this guest uses.
    pub cache: u64,
    /// Whether its cgroup may hold the host's cache of an image that other guests use too.
    pub has_shared_cache: bool,
    /// Its refaults so far.
    pub faults: Faults,
    /// How long its cgroup has stalled on memory, in all, or 0 without PSI.
    pub stall: Duration,
    /// Bytes that it has read from its disks.
    pub disk_reads: u64,
    /// The time since it last used its CPU or its devices.
    pub idle: Duration,
    /// The time since `ebb wake`, unless a park has followed that.
    pub woken_ago: Option<Duration>,
    /// Whether its VMM runs and answers, and so can carry out an order.
    pub takes_orders: bool,
    /// Whether its VMM can hold a lease on its `memory.high`.
    pub takes_limit: bool,
    /// Whether it has worked since its last statistics, and new ones are on their way.
    pub is_awaited: bool,
    /// Whether its init can trim it, without the balloon.
    pub has_init: bool,
    /// Why none of it can go to swap, even if there is swap.
    pub swap_obstacle: Option<Reason>,
    /// What it has grown by since it gave its statistics.
    pub growth: u64,
    /// `None` unless it is running, with statistics and deflate-on-OOM.
    pub balloon: Option<Balloon>,
}

impl Observation {
    /// The guest is never taken below this.
    pub(crate) fn floor(&self) -> u64 {
        self.minimum.saturating_add(MIN_GAIN).max(MIN_HELD)
    }

    /// What it holds above that, other than lazily freed memory.
    pub(crate) fn above_floor(&self) -> u64 {
        self.held.saturating_sub(self.lazy + self.floor())
    }

    /// What the host has for it in memory and in swap, other than lazily freed memory.
    pub(crate) fn footprint(&self) -> u64 {
        (self.held + self.swapped).saturating_sub(self.lazy)
    }
}

/// Counts of pages that came back from the host's swap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// All of them.
    pub refaults: u64,
    /// Those that came back soon enough to be activated.
    pub activations: u64,
    /// Those that had been active before.
    pub restores: u64,
    /// The faults that had to wait for a swap device.
    pub major: u64,
}

/// A balloon that is safe to inflate, and the statistics that its driver has given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Balloon {
    /// The size of its guest.
    pub size: u64,
    /// What it holds, according to the VMM.
    pub actual: u64,
    /// These are guest-controlled. A figure that the guest has left out counts as 0.
    pub stats: GuestStats,
}

impl Balloon {
    fn outside(&self) -> u64 {
        self.size.saturating_sub(self.actual)
    }

    pub(crate) fn available(&self) -> u64 {
        self.stats.available_bytes.unwrap_or(0).min(self.outside())
    }

    /// This includes tmpfs and locked pages, which cannot be dropped.
    pub(crate) fn cache(&self) -> u64 {
        self.stats.cache_bytes.unwrap_or(0).min(self.outside())
    }

    /// The guest's free memory, which it gives to the balloon before any of its cache.
    pub(crate) fn free(&self) -> u64 {
        let estimate = self.available().saturating_sub(self.cache());
        self.stats.free_bytes.unwrap_or(estimate).min(self.outside())
    }

    /// What the guest has allocated, with its cache and without its balloon.
    pub(crate) fn used(&self) -> u64 {
        self.outside() - self.free()
    }

    /// What a trim leaves available to the guest.
    pub(crate) fn reserve(&self) -> u64 {
        MIN_HELD.max(self.size / 100)
    }

    /// How much more the balloon could take.
    pub(crate) fn room(&self) -> u64 {
        self.available().saturating_sub(self.reserve())
    }
}

/// The host's swap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Swap {
    /// Its total size, used or not.
    pub total: u64,
    /// What is left of it.
    pub free: u64,
    /// How long a read from it has taken lately.
    pub latency: Duration,
}

impl Swap {
    /// What may still be written to it. The rest is left for the kernel's own reclaim.
    pub fn room(&self) -> u64 {
        self.free.saturating_sub(2 * self.total / RESERVE_DIVISOR)
    }

    /// Why nothing should be moved to it.
    pub fn obstacle(&self) -> Option<Reason> {
        if self.total == 0 {
            Some(Reason::NoSwap)
        } else if self.room() < MIN_GAIN / 4 {
            Some(Reason::SwapFull)
        } else {
            (self.latency > SLOW_SWAP).then_some(Reason::SwapSlow)
        }
    }
}

/// The host at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostState {
    /// What the guests may cost together.
    pub budget: u64,
    /// A cgroup limit on them, which the kernel enforces. zram's own memory is outside it.
    pub limit: Option<u64>,
    /// All that they cost.
    pub charged: u64,
    /// The part of that which is the host's page cache.
    pub cache: u64,
    /// The part which is zram's own memory.
    pub pool: u64,
    /// The host's swap.
    pub swap: Swap,
    /// The host's CPUs.
    pub cpus: usize,
    /// Those that have nothing to do at this moment.
    pub idle_cpus: usize,
}
