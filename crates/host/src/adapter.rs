//! What the service needs of a kind of VMM.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_api::{ClientError, Ended, Name, Order, Status, VmmKind};

/// What a lease is on. [`Leases`](ebb_reclaim::Leases) says what each is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
#[expect(missing_docs, reason = "they are the fields of that type")]
pub enum Setting {
    Balloon,
    Protection,
    Growth,
    Fetch,
    OomScore,
}

/// Finds the guests on a host.
pub trait Discovery: Send + Sync {
    /// The guests that seem to be running. This is called every second, and must not block.
    fn guests(&self) -> Vec<Name>;

    /// A handle on a guest's VMM. The guest may have gone already, which its first request then shows.
    fn connect(&self, name: &Name) -> Arc<dyn Vmm>;
}

/// One guest's VMM.
#[async_trait]
pub trait Vmm: Send + Sync {
    /// The VMM's process, or `None` if that is in another PID namespace. This must come from the kernel, and
    /// work even if the VMM is stopped.
    fn pid(&self) -> Result<Option<i32>, ClientError>;

    /// The guest's settings, balloon and statistics.
    async fn status(&self) -> Result<Status, ClientError>;

    /// Takes or renews a lease for a time, or with `None` gives it up.
    async fn lease(
        &self,
        setting: Setting,
        value: Option<u64>,
        time: Duration,
    ) -> Result<(), ClientError>;

    /// Carries out an order. Dropping the future cancels it.
    async fn carry_out(&self, order: Order) -> Result<Ended, ClientError>;

    /// Has the guest's lazily freed memory dropped, without waiting for that.
    async fn drop_lazy(&self) -> Result<(), ClientError> {
        Ok(())
    }

    /// Whether the VMM has ended without cleaning up.
    fn was_killed(&self) -> bool;

    /// Which VMM it is, unless it is ebb.
    fn kind(&self) -> Option<VmmKind> {
        None
    }

    /// Whether the guest is no longer this service's to manage, though it may be running.
    fn is_withdrawn(&self) -> bool {
        false
    }
}
