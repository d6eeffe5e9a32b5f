//! The bodies of ebb's own routes. Amounts of memory are in bytes.

use std::time::Duration;

use ebb_metrics::{Discards, GuestFigures, GuestSample, Residency};
use serde::{Deserialize, Serialize};

use crate::firecracker::State;

/// `GET /ebb/v1/guest`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The guest's name.
    pub name: String,
    /// The monitor's process.
    pub pid: u32,
    /// Running or paused.
    pub state: State,
    /// Since the monitor started.
    pub uptime_seconds: u64,
    /// The number of vCPUs.
    pub cpus: u8,
    /// The configured size.
    pub memory_bytes: u64,
    /// Host memory behind guest RAM, lazily freed included.
    pub resident_bytes: Option<u64>,
    /// The part of that which the host may drop at no cost.
    pub lazy_free_bytes: Option<u64>,
    /// Whether the VMM can drop that on request. It is left out while there is none.
    pub can_drop_lazy: Option<bool>,
    /// The part of the resident memory that is on huge pages.
    pub huge_page_bytes: Option<u64>,
    /// Guest RAM in the host's swap.
    pub swapped_bytes: Option<u64>,
    /// Guest RAM that is kept out of swap, because the guest's kernel has its code there.
    pub locked_bytes: u64,
    /// The policy leaves it this much: `--min-memory`, or what the operator protects in its cgroup.
    pub min_memory_bytes: u64,
    /// Its share of a tight budget, beside other guests'.
    pub weight: u32,
    /// The live lease on its cgroup's `memory.low`.
    pub protected_bytes: u64,
    /// What it has read from its disks, if it has any.
    pub disk_read_bytes: Option<u64>,
    /// What became of reported and ballooned memory.
    pub discards: Discards,
    /// The balloon.
    pub balloon: BalloonStatus,
    /// What the guest says, if it has said anything.
    pub statistics: Option<GuestStatistics>,
}

impl Status {
    /// Its metrics, `age` after it was given.
    pub fn sample(&self, age: Duration) -> GuestSample {
        let residency = || {
            Some(Residency {
                resident: self.resident_bytes?,
                lazy_free: self.lazy_free_bytes?,
                huge_pages: self.huge_page_bytes?,
                swapped: self.swapped_bytes?,
            })
        };
        GuestSample {
            name: self.name.clone(),
            memory: self.memory_bytes,
            residency: residency(),
            figures: self.statistics.map(|statistics| GuestFigures {
                free: statistics.free_bytes,
                available: statistics.available_bytes,
                cache: statistics.cache_bytes,
                age: Duration::from_millis(statistics.age_ms) + age,
            }),
            balloon_target: self.balloon.target_bytes,
            balloon_actual: self.balloon.actual_bytes,
            disk_reads: self.disk_read_bytes,
            locked: self.locked_bytes,
            discards: self.discards.clone(),
        }
    }
}

/// The balloon's part of a [`Status`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BalloonStatus {
    /// What the operator asked for.
    pub operator_bytes: u64,
    /// The largest of that and the live leases.
    pub target_bytes: u64,
    /// What it holds.
    pub actual_bytes: u64,
    /// What the guest's driver agreed to, if one is running.
    pub driver: Option<Driver>,
}

/// The optional features that a guest's driver uses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Driver {
    /// Free page reporting.
    pub reporting: bool,
    /// Statistics.
    pub statistics: bool,
    /// Deflation when the guest runs out of memory.
    pub deflate_on_oom: bool,
}

/// The guest's own figures in a [`Status`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GuestStatistics {
    /// How long ago the guest gave them.
    pub age_ms: u64,
    /// Unused.
    pub free_bytes: Option<u64>,
    /// Usable without swapping.
    pub available_bytes: Option<u64>,
    /// Page cache.
    pub cache_bytes: Option<u64>,
    /// Written to the guest's own swap, in all.
    pub swap_out_bytes: Option<u64>,
    /// Processes that it has killed for memory.
    pub oom_kills: Option<u64>,
}

/// Who can hold a lease on the balloon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// `ebb trim`.
    Trim,
    /// `ebb host`.
    Policy,
}

impl Holder {
    /// Every holder.
    pub const ALL: [Self; 2] = [Self::Trim, Self::Policy];

    /// The name in a path.
    pub fn name(self) -> &'static str {
        match self {
            Self::Trim => "trim",
            Self::Policy => "policy",
        }
    }
}

/// An amount that lapses unless it is renewed: a balloon target for `PUT /ebb/v1/leases/{holder}`,
/// and `memory.low` for `PUT /ebb/v1/protection`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lease {
    /// The least that the balloon should hold, or that the cgroup should protect.
    pub bytes: u64,
    /// For how long, up to [`Lease::MAX_TTL_MS`].
    pub ttl_ms: u64,
}

impl Lease {
    /// The longest that a holder which has died can keep a guest squeezed.
    pub const MAX_TTL_MS: u64 = 60_000;
}

/// `POST /ebb/v1/stop`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    /// End the guest at once, rather than press its power button.
    #[serde(default)]
    pub force: bool,
}
