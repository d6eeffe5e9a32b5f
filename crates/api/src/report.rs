//! What `ebb host` knows at one moment. The metrics and the [`Overview`](crate::Overview) are both made from
//! this. Amounts of memory are in bytes, and `None` is unknown.

use std::time::Duration;

use crate::{LastDecision, Status};

/// The host as a whole.
#[derive(Clone, Debug, Default)]
pub struct HostReport {
    /// What its guests may hold together.
    pub budget: u64,
    /// What the guests and their VMMs hold.
    pub resident: u64,
    /// The sum of the guests' minimums.
    pub minimums: u64,
    /// The sum of the guests' sizes.
    pub configured: u64,
    /// The host's memory, or the limit that its guests share if that is lower.
    pub memory: u64,
    /// The size of its swap.
    pub swap: u64,
    /// The unused part of its swap.
    pub swap_free: u64,
    /// Whether the service only reports what it would do.
    pub is_dry_run: bool,
    /// The guests, in order of name.
    pub guests: Vec<GuestReport>,
}

/// What the service has measured of one guest, and done to it.
#[derive(Clone, Debug, Default)]
pub struct GuestReport {
    /// The name of the guest's socket.
    pub name: String,
    /// The VMM's reply to the last poll, or `None` if it gave none.
    pub status: Option<Status>,
    /// Refaults, activations and restores of anonymous pages in its cgroup.
    pub workingset: Option<[u64; 3]>,
    /// The time that its cgroup has stalled on memory.
    pub stall: Option<Duration>,
    /// The major faults of its cgroup, or else of its process.
    pub major_faults: u64,
    /// The pages that have recently come back from swap in a second.
    pub refault_rate: u64,
    /// The estimate of its working set.
    pub working_set: u64,
    /// `working`, `streaming` or `sleeping`.
    pub activity: &'static str,
    /// Its share of a tight budget.
    pub ceiling: Option<u64>,
    /// The lease on its `memory.low`.
    pub protected: u64,
    /// How far its balloon fell short of the policy's last target.
    pub shortfall: u64,
    /// The policy's most recent decision.
    pub last_decision: Option<LastDecision>,
    /// The number of decisions, by action and reason.
    pub decisions: Vec<(&'static str, &'static str, u64)>,
    /// The host memory that each action has freed.
    pub reclaimed: Vec<(&'static str, u64)>,
}
