//! The bodies of ebb's own routes. Amounts of memory are in bytes.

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
    /// The balloon.
    pub balloon: BalloonStatus,
    /// What the guest says, if it has said anything.
    pub statistics: Option<GuestStatistics>,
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
}

/// Who can hold a lease on the balloon.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Holder {
    /// `ebb trim`.
    Trim,
    /// A controller that runs by itself.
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

/// `PUT /ebb/v1/leases/{holder}`: a balloon target that lapses unless it is renewed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lease {
    /// The least that the balloon should hold.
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
