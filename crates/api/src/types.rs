//! The bodies of ebb's own routes. Amounts of memory are in bytes.

use ebb_memory::Discards;
use ebb_stats::GuestStats;
use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantArray};

use crate::firecracker::State;

/// `GET /ebb/v1/guest`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The guest's name.
    pub name: String,
    /// The VMM's process ID.
    pub pid: u32,
    /// Running or paused.
    pub state: State,
    /// The time since the VMM started.
    pub uptime_seconds: u64,
    /// The number of vCPUs.
    pub cpus: u8,
    /// The configured size.
    pub memory_bytes: u64,
    /// Host memory behind guest RAM, lazily freed included.
    pub resident_bytes: Option<u64>,
    /// The part of the resident memory that the host may drop at no cost.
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
    /// What it has written to its disks, if it has any.
    pub disk_written_bytes: Option<u64>,
    /// What became of reported and ballooned memory.
    pub discards: Discards,
    /// The balloon's state.
    pub balloon: BalloonStatus,
    /// The guest's own statistics, if it has given any.
    pub statistics: Option<GuestStats>,
}

/// The balloon's part of a [`Status`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BalloonStatus {
    /// What the operator asked for.
    pub operator_bytes: u64,
    /// The effective target: the largest of the operator's value and the live leases.
    pub target_bytes: u64,
    /// What the balloon holds.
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

/// Who can hold a lease on the balloon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Holder {
    /// `ebb trim`.
    Trim,
    /// `ebb host`.
    Policy,
}

/// An amount that expires unless it is renewed: a balloon target for `PUT /ebb/v1/leases/{holder}`,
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
    /// This bounds how long the lease of a holder that has died stays in force.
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
