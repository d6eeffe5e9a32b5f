//! What the service needs of a kind of VMM.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_api::{ClientError, Ended, Name, Order, Status, VmmKind};

/// Larger than any guest can be. A VMM that claims more is not believed, because its figures go
/// into sums that must not overflow.
pub(crate) const MAX_GUEST_SIZE: u64 = 1 << 42;

/// A setting on which the service can hold a lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::VariantArray)]
pub enum Setting {
    /// The least that the balloon should hold, in bytes.
    Balloon,
    /// The `memory.low` of the guest's cgroup.
    Protection,
    /// The `memory.high` of the guest's cgroup: the size that the guest may grow to.
    MemoryHigh,
    /// The most that the VMM may fetch from swap ahead of the guest's faults, in bytes.
    Fetch,
    /// The VMM's `oom_score_adj`.
    OomScore,
    /// Drop-behind in a guest of ebb's init. The value has no meaning.
    DropBehind,
}

/// Finds the guests on a host.
pub trait Discovery: Send + Sync {
    /// The guests that seem to be running. This is called every second, and must not block.
    fn guests(&self) -> Vec<Name>;

    /// Returns a handle on a guest's VMM. If the guest has gone already, the first request fails.
    fn connect(&self, name: &Name) -> Arc<dyn Vmm>;
}

/// One guest's VMM.
#[async_trait]
pub trait Vmm: Send + Sync {
    /// The VMM's process ID, or `None` if it is in another PID namespace. The ID must come from the
    /// kernel, so that this works even if the VMM is stopped.
    fn pid(&self) -> Result<Option<i32>, ClientError>;

    /// The guest's settings, balloon and statistics.
    async fn status(&self) -> Result<Status, ClientError>;

    /// Takes or renews a lease that lasts for `time`. A `value` of `None` gives the lease up.
    async fn lease(
        &self,
        setting: Setting,
        value: Option<u64>,
        time: Duration,
    ) -> Result<(), ClientError>;

    /// Carries out an order. Dropping the future cancels it.
    async fn carry_out(&self, order: Order) -> Result<Ended, ClientError>;

    /// Asks the VMM to drop the guest's lazily freed (`MADV_FREE`) memory, and does not wait for it
    /// to finish.
    async fn drop_lazy(&self) -> Result<(), ClientError> {
        Ok(())
    }

    /// Whether the VMM has ended without cleaning up.
    fn was_killed(&self) -> bool;

    /// The kind of VMM, or `None` for ebb itself.
    fn kind(&self) -> Option<VmmKind> {
        None
    }

    /// The ID of the VMM's user, if it is ebb's and was not found in the runtime folder. Only the
    /// operator can put a guest there.
    fn uid(&self) -> Option<u32> {
        None
    }

    /// Whether the VMM is the operator's, so that what it claims for its guest is granted. A user ID
    /// of 0 is not enough, since a container's root has that too.
    fn is_trusted(&self) -> bool {
        self.uid().is_none()
    }

    /// Whether the VMM can set its `memory.high`, and lift that if the service is killed.
    fn takes_limit(&self) -> bool {
        self.kind().is_none()
    }

    /// Whether the service has given the guest up, although it may still be running.
    fn is_withdrawn(&self) -> bool {
        false
    }
}
