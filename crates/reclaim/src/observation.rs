//! The policy's input: measurements of the guests and of the host.

use std::time::Duration;

use ebb_stats::GuestStats;

use crate::Reason;
use crate::tuning::*;

/// One guest at one moment. Only [`Self::balloon`] has figures that the guest controls.
#[derive(Clone, Copy, Debug, Default)]
pub struct Observation {
    /// The guest's configured size.
    pub size: u64,
    /// The least host memory that reclaim must leave the guest.
    pub minimum: u64,
    /// The guest's weight, relative to other guests, when a tight budget is divided.
    pub weight: u32,
    /// The host memory that the VMM's process holds.
    pub held: u64,
    /// The part of `held` that is lazily freed, and that the VMM can drop on request.
    pub lazy: u64,
    /// What the guest has in the host's swap.
    pub swapped: u64,
    /// The part of `swapped` that the host's kernel has written to a disk, but still has in RAM.
    pub swap_cache: u64,
    /// The host's page cache of files that only this guest uses.
    pub cache: u64,
    /// Whether the guest's cgroup may hold the host's cache of an image that other guests use too.
    pub has_shared_cache: bool,
    /// The guest's total refaults from the host's swap.
    pub faults: Faults,
    /// The total time that the guest's cgroup has stalled on memory, or 0 without PSI.
    pub stall: Duration,
    /// The total bytes that the guest has read from its disks.
    pub disk_reads: u64,
    /// The time since the guest last used its CPU or its devices.
    pub idle: Duration,
    /// The time since `ebb wake`, unless a park has followed that.
    pub woken_ago: Option<Duration>,
    /// Whether the VMM answers, and its guest is in a state in which an order can be carried out.
    pub takes_orders: bool,
    /// Whether the VMM can hold a lease on its cgroup's `memory.high`.
    pub takes_limit: bool,
    /// Whether the guest has been active since its last statistics, and new ones are on their way.
    pub awaits_stats: bool,
    /// Whether the guest runs ebb's init, which can trim it without the balloon.
    pub has_init: bool,
    /// Why none of the guest's memory can go to swap, even if the host has swap.
    pub swap_obstacle: Option<Reason>,
    /// How much the guest has grown since it gave its statistics.
    pub growth: u64,
    /// The guest's balloon, if the guest is running and its driver has statistics and
    /// deflate-on-OOM.
    pub balloon: Option<Balloon>,
}

impl Observation {
    /// The size below which reclaim never takes the guest.
    pub(crate) fn floor(&self) -> u64 {
        self.minimum.saturating_add(MIN_GAIN).max(MIN_HELD)
    }

    /// What the guest holds above its floor, other than lazily freed memory.
    pub(crate) fn above_floor(&self) -> u64 {
        self.held.saturating_sub(self.lazy + self.floor())
    }

    /// What the guest has in the host's RAM and swap together, other than lazily freed memory.
    pub(crate) fn footprint(&self) -> u64 {
        (self.held + self.swapped).saturating_sub(self.lazy)
    }

    /// Memory that the guest has freed but not reported, so that the host still holds it.
    pub(crate) fn unreported_free(&self) -> u64 {
        self.balloon
            .map_or(0, |balloon| self.footprint().saturating_sub(balloon.used() + self.growth))
    }
}

/// Counts of pages that came back from the host's swap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// All refaults.
    pub refaults: u64,
    /// Refaults that came soon enough for the page to be activated.
    pub activations: u64,
    /// Refaults of pages that were active before their eviction.
    pub restores: u64,
    /// The faults that had to wait for a swap device.
    pub major: u64,
}

impl Faults {
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            refaults: self.refaults.saturating_sub(earlier.refaults),
            activations: self.activations.saturating_sub(earlier.activations),
            restores: self.restores.saturating_sub(earlier.restores),
            major: self.major.saturating_sub(earlier.major),
        }
    }
}

/// The signs of memory shortage that [`Balloon::shows_distress`] should ignore.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Tolerated {
    /// The guest has less than half of its reserve available.
    pub low_memory: bool,
    /// The guest has written to its own swap.
    pub swapping: bool,
}

/// A balloon that is safe to inflate, and the statistics that its driver has given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Balloon {
    /// The guest's configured size.
    pub size: u64,
    /// What the balloon holds, according to the VMM.
    pub actual: u64,
    /// The guest controls these figures, so each amount is capped when it is read. A figure that
    /// the guest has left out counts as 0.
    pub stats: GuestStats,
}

impl Balloon {
    /// The guest's memory that is not in the balloon.
    fn outside(&self) -> u64 {
        self.size.saturating_sub(self.actual)
    }

    pub(crate) fn available(&self) -> u64 {
        self.stats.available_bytes.unwrap_or(0).min(self.outside())
    }

    /// The guest's page cache. It includes tmpfs and locked pages, which cannot be dropped.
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

    /// Whether the guest is short of memory. A balloon that holds less than `expected` has been
    /// deflated on OOM. OOM kills and swapping count if they have risen since `baseline`.
    pub(crate) fn shows_distress(
        &self,
        expected: u64,
        baseline: &GuestStats,
        tolerated: Tolerated,
    ) -> bool {
        let has_deflated = self.actual < expected;
        let has_killed = self.stats.oom_kills > baseline.oom_kills;
        let has_low_memory = self.available() < self.reserve() / 2;
        let has_swapped = self.stats.swap_out_bytes > baseline.swap_out_bytes;
        has_deflated
            || has_killed
            || (has_low_memory && !tolerated.low_memory)
            || (has_swapped && !tolerated.swapping)
    }
}

/// The host's swap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Swap {
    /// The total size of the swap.
    pub total: u64,
    /// The unused part of the swap.
    pub free: u64,
    /// The recent latency of a read from swap.
    pub latency: Duration,
}

impl Swap {
    /// How much more the policy may write to swap. The rest is left for the kernel's own reclaim.
    pub fn room(&self) -> u64 {
        self.free.saturating_sub(2 * self.total / RESERVE_DIVISOR)
    }

    /// Why the policy should move nothing to swap.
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
    /// A cgroup limit on all the guests, which the kernel enforces. zram's own memory does not
    /// count against it.
    pub limit: Option<u64>,
    /// All the RAM that the guests cost.
    pub charged: u64,
    /// The part of `charged` that is the host's page cache.
    pub cache: u64,
    /// The part of `charged` that is zram's own memory.
    pub pool: u64,
    /// The host's swap.
    pub swap: Swap,
    /// The number of the host's CPUs.
    pub cpus: usize,
    /// The number of CPUs that are idle at this moment.
    pub idle_cpus: usize,
}
