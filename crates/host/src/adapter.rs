//! What the service needs of a kind of VMM.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_api::{ClientError, Name, Status, VmmKind};
use ebb_reclaim::FetchLimit;

/// How long a VMM keeps a [`FetchLimit`] that is not set again.
pub const FETCH_LIMIT_TIME: Duration = Duration::from_secs(60);

/// Finds the guests on a host.
pub trait Discovery: Send + Sync {
    /// The guests that seem to be running. This is called every second, and must not block.
    fn guests(&self) -> Vec<Name>;

    /// A handle on a guest's VMM. The guest may have gone already, which its first request then shows.
    fn connect(&self, name: &Name) -> Arc<dyn Vmm>;
}

/// One guest's VMM. Both kinds of lease expire after [`LEASE_TIME`](ebb_reclaim::LEASE_TIME) unless they are set
/// again, and an amount of 0 gives one up.
#[async_trait]
pub trait Vmm: Send + Sync {
    /// The VMM's process, or `None` if that is in another PID namespace. This must come from the kernel, and
    /// work even if the VMM is stopped.
    fn pid(&self) -> Result<Option<i32>, ClientError>;

    /// The guest's settings, balloon and statistics.
    async fn status(&self) -> Result<Status, ClientError>;

    /// Has the balloon hold at least this much.
    async fn lease_balloon(&self, bytes: u64) -> Result<(), ClientError>;

    /// Has the guest's `memory.low` be at least this much.
    async fn lease_protection(&self, bytes: u64) -> Result<(), ClientError>;

    /// Has a guest that [can](Status::can_trim_itself) trim itself, without waiting for that.
    fn start_trim(&self) {}

    /// Has the guest's lazily freed memory dropped.
    async fn drop_lazy(&self) -> Result<(), ClientError>;

    /// Has all of the guest moved to swap, without waiting for that.
    async fn page_out(&self) -> Result<(), ClientError>;

    /// Limits what is fetched from swap for [`FETCH_LIMIT_TIME`], or with `None` lifts the limit.
    async fn limit_fetching(&self, limit: Option<FetchLimit>) -> Result<(), ClientError>;

    /// Whether the VMM has ended without cleaning up.
    fn was_killed(&self) -> bool;

    /// Which VMM it is, unless it is ebb.
    fn kind(&self) -> Option<VmmKind> {
        None
    }

    /// Stands in for [`Process::set_oom_score`](crate::Process::set_oom_score), where the change has to be recorded.
    fn set_oom_score(&self, _score: Option<u16>) -> Option<anyhow::Result<()>> {
        None
    }

    /// Whether the guest is no longer this service's to manage, though it may be running.
    fn is_withdrawn(&self) -> bool {
        false
    }
}
