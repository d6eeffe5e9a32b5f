//! What passes between a managed guest and its task: requests one way, and readings the other.

use std::time::Duration;

use ebb_reclaim::mechanisms::BalloonLeases;
use tokio::time::Instant;

use super::client::Reading;

/// After the operator has set the balloon, the service leaves it alone for this long.
const OVERRIDE_TIME: Duration = Duration::from_secs(60);

/// What a managed guest's task is asked to do.
#[derive(Default)]
pub(super) struct Requests {
    /// The requested leases on the balloon.
    pub leases: BalloonLeases,
    /// When a status was last asked for.
    pub status_asked_at: Option<Instant>,
    /// When the operator last replaced a balloon target of the service's.
    pub overridden_at: Option<Instant>,
    /// Whether the task is to undo every change and give the guest up.
    pub is_withdrawn: bool,
}

impl Requests {
    /// Whether the operator has set the balloon so recently that the leases are ignored.
    pub fn is_overridden(&self) -> bool {
        self.overridden_at.is_some_and(|then| then.elapsed() < OVERRIDE_TIME)
    }

    /// The least that the balloon should hold.
    pub fn balloon(&self) -> u64 {
        if self.is_withdrawn || self.is_overridden() { 0 } else { self.leases.target() }
    }
}

/// The task's last attempt to read the VMM.
#[derive(Clone)]
pub(super) struct LastRead {
    /// When the attempt began. A request for a status waits for an attempt that began after it.
    pub started: Instant,
    pub outcome: Result<Reading, String>,
    /// The operator's target for the balloon.
    pub operator_target: u64,
    /// Whether the task has ended, so that no other attempt will follow.
    pub is_final: bool,
}
