//! The adapter for ebb's own guests.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_api::{
    Client, ClientError, DropBehind, Ended, FetchLimit, Holder, Lease, Name, OomScore, Order,
    RuntimeDir, Status,
};

use crate::{Discovery, Setting, Vmm};

impl Discovery for RuntimeDir {
    fn guests(&self) -> Vec<Name> {
        // An empty list does no harm if the folder cannot be read for a moment: a guest leaves the
        // service only when its own task finds that it has gone.
        self.names().unwrap_or_default()
    }

    fn connect(&self, name: &Name) -> Arc<dyn Vmm> {
        Arc::new(Client::new(self, name.clone()))
    }
}

#[async_trait]
impl Vmm for Client {
    fn pid(&self) -> Result<Option<i32>, ClientError> {
        Self::pid(self)
    }

    async fn status(&self) -> Result<Status, ClientError> {
        Self::status(self).await
    }

    async fn lease(
        &self,
        setting: Setting,
        value: Option<u64>,
        time: Duration,
    ) -> Result<(), ClientError> {
        // A lease that lasts for no time gives the setting up.
        let ttl_ms = if value.is_some() { time.as_secs() * 1000 } else { 0 };
        let bytes = value.unwrap_or(0);
        match setting {
            Setting::Balloon => Self::lease(self, Holder::Policy, Lease { bytes, ttl_ms }).await,
            Setting::Protection => self.protect(Lease { bytes, ttl_ms }).await,
            Setting::MemoryHigh => self.limit(Lease { bytes, ttl_ms }).await,
            Setting::Fetch => {
                self.limit_fetching(FetchLimit { bytes, on_refault: bytes > 0, ttl_ms }).await
            }
            Setting::DropBehind => self.lease_drop_behind(DropBehind { ttl_ms }).await,
            Setting::OomScore => {
                let score = bytes.try_into().unwrap_or(u16::MAX);
                self.lease_oom_score(OomScore { score, ttl_ms }).await
            }
        }
    }

    async fn carry_out(&self, order: Order) -> Result<Ended, ClientError> {
        self.reclaim(order).await
    }

    async fn drop_lazy(&self) -> Result<(), ClientError> {
        Self::drop_lazy(self).await
    }

    fn was_killed(&self) -> bool {
        self.has_stale_socket()
    }
}
