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
    /// Its refaults so far.
    pub faults: Faults,
    /// How long its cgroup has stalled on memory, in all, or 0 without PSI.
    pub stall: Duration,
    /// The CPU time that it has used.
    pub cpu: Duration,
    /// Bytes that it has read from its disks.
    pub disk_reads: u64,
    /// Bytes that it has written to them.
    pub disk_writes: u64,
    /// The host's page cache that is charged to its cgroup.
    pub cache: u64,
    /// The part of that which may be of images that other guests use too.
    pub shared_cache: u64,
    /// What its VMM says of parks and wakes.
    pub paging: Paging,
    /// Bytes that offloading has freed since the last observation.
    pub offloaded: u64,
    /// Why it cannot be offloaded, even if there is swap.
    pub offload_obstacle: Option<Reason>,
    /// `None` unless it is running, with statistics and deflate-on-OOM.
    pub balloon: Option<Balloon>,
    /// Why there is no `balloon`, if the guest is running and has those.
    pub balloon_obstacle: Option<Reason>,
}

/// Parks and wakes, by the policy or by an operator.
#[derive(Clone, Copy, Debug, Default)]
pub struct Paging {
    /// Whether the VMM runs and answers, and so could page its guest out.
    pub is_available: bool,
    /// Whether the guest's init can trim it, without the balloon. The VMM is busy while it does.
    pub can_trim_itself: bool,
    /// Whether one is in progress.
    pub is_busy: bool,
    /// All that parks have paged out.
    pub paged_out: u64,
    /// The time since the last wake, unless a park has followed it.
    pub woken_ago: Option<Duration>,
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

/// A balloon, and the statistics that its driver has given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Balloon {
    /// What it holds, according to the VMM.
    pub actual: u64,
    /// These are guest-controlled.
    pub stats: GuestStats,
}

/// A figure that the guest has left out counts as 0.
impl Balloon {
    pub(crate) fn available(&self) -> u64 {
        self.stats.available_bytes.unwrap_or(0)
    }

    pub(crate) fn cache(&self) -> u64 {
        self.stats.cache_bytes.unwrap_or(0)
    }

    pub(crate) fn swap_out(&self) -> u64 {
        self.stats.swap_out_bytes.unwrap_or(0)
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

/// What a guest's controller knows of the rest of the host.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostState {
    /// What all the guests may hold together.
    pub budget: u64,
    /// Whether they want nearly all of that, with their lazily freed memory.
    pub is_tight: bool,
    /// This guest's share of the budget, if the guests want too much even without lazily freed memory.
    pub ceiling: Option<u64>,
    /// What this guest could take on at once, if it were working.
    pub room: u64,
    /// This guest's part of the host page cache that the budget has no room for.
    pub excess_cache: u64,
    /// A cgroup limit holds the guests to the budget, so the policy only steers the kernel with `memory.low`.
    pub kernel_enforces_limit: bool,
    /// Streaming guests get the weight of working ones.
    pub streamers_count_as_working: bool,
    /// The host's swap.
    pub swap: Swap,
    /// Whether the kernel orders pages by generations, rather than with the classic LRU.
    pub has_mglru: bool,
    /// No plan is carried out, so nothing is concluded from a plan's having no effect.
    pub is_dry_run: bool,
}

impl Observation {
    /// The guest is never taken below this.
    pub(crate) fn floor(&self) -> u64 {
        self.minimum.saturating_add(MINIMUM_MARGIN).max(MIN_HELD)
    }

    /// Whether it has been told to expect work.
    pub(crate) fn is_woken(&self) -> bool {
        self.paging.woken_ago.is_some_and(|age| age < WAKE_GRACE_PERIOD)
    }

    /// The least that is worth a trim.
    pub(crate) fn min_trim(&self) -> u64 {
        MIN_TRIM.max(self.size / TRIM_DIVISOR)
    }

    /// What a trim leaves available to the guest.
    pub(crate) fn reserve(&self) -> u64 {
        MIN_RESERVE.max(self.size / 100)
    }

    /// The balloon, unless the guest has stopped giving figures.
    pub(crate) fn live_balloon(&self) -> Option<Balloon> {
        self.balloon.filter(|balloon| balloon.stats.age() < MAX_STATISTICS_AGE)
    }
}

impl HostState {
    /// Why none of a guest can go to swap.
    pub(crate) fn offload_obstacle(&self, observation: &Observation) -> Option<Reason> {
        self.swap.obstacle().or(observation.offload_obstacle)
    }

    /// What a guest holds above its ceiling, not counting lazily freed memory.
    pub(crate) fn excess(&self, observation: &Observation) -> u64 {
        self.ceiling.map_or(0, |ceiling| {
            observation.held.saturating_sub(observation.lazy).saturating_sub(ceiling)
        })
    }
}

impl Swap {
    /// What may still be written to it.
    pub fn room(&self) -> u64 {
        self.free.saturating_sub(self.total / SWAP_RESERVE_DIVISOR)
    }

    /// Whether memory can be offloaded to it.
    pub fn is_usable(&self) -> bool {
        self.obstacle().is_none()
    }

    /// Why nothing should be offloaded to it.
    pub(crate) fn obstacle(&self) -> Option<Reason> {
        if self.total == 0 {
            Some(Reason::NoSwap)
        } else if self.room() < MIN_STEP {
            Some(Reason::SwapFull)
        } else {
            (self.latency > SLOW_SWAP).then_some(Reason::SwapSlow)
        }
    }
}
