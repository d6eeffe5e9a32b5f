//! What the service needs of a kind of VMM.

use std::sync::Arc;

use async_trait::async_trait;
use ebb_api::{ClientError, Name, Status};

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

    /// Has the guest's lazily freed memory dropped.
    async fn drop_lazy(&self) -> Result<(), ClientError>;
}
