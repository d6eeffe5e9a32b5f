//! What the policy is told.

use std::time::Duration;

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
    /// Its totals so far.
    pub faults: Faults,
    /// How long its cgroup has stalled on memory, in all, or 0 without PSI.
    pub stall: Duration,
    /// The CPU time that it has used.
    pub cpu: Duration,
    /// Bytes that it has read from its disks.
    pub disk_reads: u64,
    /// Bytes that offloading has freed, in all.
    pub offloaded: u64,
    /// Why it cannot be offloaded, even if there is swap.
    pub offload_obstacle: Option<Reason>,
    /// `None` unless it is running, with statistics and deflate-on-OOM.
    pub balloon: Option<Balloon>,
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

/// A balloon, and what its driver says. Only `actual` and `age` can be trusted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Balloon {
    /// What it holds.
    pub actual: u64,
    /// How long ago the guest gave the figures below.
    pub age: Duration,
    /// Usable without swapping.
    pub available: u64,
    /// Page cache, with tmpfs and locked pages.
    pub cache: u64,
    /// Bytes written to the guest's own swap, in all.
    pub swap_out: u64,
    /// Processes that it has killed for memory.
    pub oom_kills: u64,
}

/// The host's swap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Swap {
    /// Its size.
    pub total: u64,
    /// What is left of it.
    pub free: u64,
    /// How long a read from it has taken lately.
    pub latency: Duration,
}

/// What a guest's controller knows of the rest of the host.
#[derive(Clone, Copy, Debug, Default)]
pub struct Surroundings {
    /// What all the guests may hold together.
    pub budget: u64,
    /// Whether they want nearly all of that, with their lazily freed memory.
    pub is_tight: bool,
    /// This guest's part of it, if they want too much even without.
    pub ceiling: Option<u64>,
    /// The kernel holds the guests to the budget, and needs only to be told whom to spare.
    pub is_kernels: bool,
    /// Streamers count as working.
    pub spares_streamers: bool,
    /// The host's swap.
    pub swap: Swap,
    /// Whether the kernel orders pages by generations, rather than with the classic LRU.
    pub has_mglru: bool,
    /// No plan is carried out, so nothing is concluded from a plan's having no effect.
    pub is_dry_run: bool,
}

impl Observation {
    /// It is never taken below this.
    pub(crate) fn floor(&self) -> u64 {
        self.minimum.saturating_add(MINIMUM_MARGIN).max(LEAST_HELD)
    }

    /// The balloon, unless the guest has stopped giving figures.
    pub(crate) fn live_balloon(&self) -> Option<Balloon> {
        self.balloon.filter(|balloon| balloon.age < STALE)
    }
}

impl Surroundings {
    /// What a guest holds above its ceiling, apart from what it has given up already.
    pub(crate) fn excess(&self, seen: &Observation) -> u64 {
        self.ceiling
            .map_or(0, |ceiling| seen.held.saturating_sub(seen.lazy).saturating_sub(ceiling))
    }
}

impl Swap {
    /// What may still be written to it.
    pub fn room(&self) -> u64 {
        self.free.saturating_sub(self.total / SWAP_RESERVE_DIVISOR)
    }

    /// Why nothing should be offloaded to it.
    pub fn obstacle(&self) -> Option<Reason> {
        if self.total == 0 {
            Some(Reason::NoSwap)
        } else if self.room() < LEAST_STEP {
            Some(Reason::SwapFull)
        } else {
            (self.latency > SLOW_SWAP).then_some(Reason::SwapSlow)
        }
    }
}
