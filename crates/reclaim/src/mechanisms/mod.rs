//! The mechanisms of reclaim: trim, park, wake and leases. Each is written once, over the
//! [`Controls`] that every kind of VMM provides.

mod activity;
mod lease;
mod operations;
mod trim;

use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use self::lease::{BalloonLeases, Holder, Leased};
pub use self::operations::{Moved, Operations, carry_out, park, trim, wake};
use crate::{Action, Balloon, Reason};

/// Why a guest's memory cannot be moved, as a sentence for the operator.
pub type Refusal = String;

/// What the mechanisms need of one guest's VMM. Dropping the future of any method cancels its work.
#[async_trait]
pub trait Controls: Send + Sync + 'static {
    /// The state that the mechanisms keep for this guest.
    fn operations(&self) -> &Operations;

    /// How often to poll the guest while an operation on it is in progress.
    fn poll_period(&self) -> Duration;

    /// Fails unless the guest's memory can be moved at present.
    async fn check(&self) -> Result<(), Refusal>;

    /// The guest's resident and swapped bytes, where those are known.
    async fn residency(&self) -> Option<(u64, u64)>;

    /// Returns the balloon, or why it must be left alone. This asks the guest for new statistics,
    /// but may return before they arrive.
    async fn balloon(&self) -> Result<Balloon, Reason>;

    /// What the balloon holds beyond its target, and so has yet to deflate.
    async fn balloon_excess(&self) -> u64;

    /// Asks the balloon to hold at least `bytes` for `time`. An amount of 0 gives the lease up.
    fn lease(&self, holder: Holder, bytes: u64, time: Duration);

    /// The CPU time that the guest has used.
    fn cpu_time(&self) -> Duration;

    /// The time since the guest last used its devices.
    fn idle_time(&self) -> Duration;

    /// Has ebb's init drop the guest's page cache, or returns `None` for a guest without that init.
    async fn trim_by_init(&self) -> Option<Result<(), Refusal>>;

    /// Moves up to this many bytes to swap. Returns the CPU time that this took outside the VMM's
    /// process.
    async fn page_out(&self, bytes: u64) -> Result<Duration, Refusal>;

    /// Fetches the guest's memory from swap, as far as the host has room.
    async fn fetch(&self) -> Result<(), Refusal>;

    /// Why none of the guest's memory can go to swap, or `None` if it can.
    fn swap_obstacle(&self) -> Option<String>;
}

/// An order to take memory from a guest. This is the body of `POST /ebb/v1/reclaim`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Order {
    /// How to take the memory. A VMM carries out only `trim_free`, `trim`, `trim_by_init` and
    /// `park`.
    pub action: Action,
    /// The most to take. For `trim` that is page cache, on top of the guest's free memory.
    pub bytes: u64,
    /// A trim leaves the guest this much in the host's memory.
    #[serde(default)]
    pub floor_bytes: u64,
    /// A trim that succeeds leaves up to this much in the balloon for a few seconds, so that the
    /// policy can take it over with a lease of its own.
    #[serde(default)]
    pub keep_bytes: u64,
    /// If this is given, the guest's devices must have been idle for so long, and any activity
    /// cancels the order.
    #[serde(default)]
    pub idle_ms: Option<u64>,
    /// Whether a trim goes on when the guest starts to use its own swap.
    #[serde(default)]
    pub may_swap: bool,
}

impl Order {
    /// An order for all that an action can take, as an operator gives it.
    pub fn all(action: Action) -> Self {
        Self {
            action,
            bytes: u64::MAX,
            floor_bytes: 0,
            keep_bytes: 0,
            idle_ms: None,
            may_swap: true,
        }
    }
}

/// How an [`Order`] has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ended {
    /// `done`, or why the order has ended early.
    pub reason: Reason,
    /// What has been left in the balloon.
    pub kept_bytes: u64,
    /// How far a balloon that stopped moving was from its target.
    pub shortfall_bytes: u64,
    /// The CPU time that a page-out took outside the VMM's process. See [`Controls::page_out`].
    #[serde(skip)]
    pub outside_cpu: Duration,
}

impl From<Reason> for Ended {
    fn from(reason: Reason) -> Self {
        Self { reason, kept_bytes: 0, shortfall_bytes: 0, outside_cpu: Duration::ZERO }
    }
}
