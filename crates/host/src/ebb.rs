//! The adapter for ebb's own guests.

use std::sync::Arc;

use async_trait::async_trait;
use ebb_api::{Client, ClientError, Holder, Lease, Name, RuntimeDir, Status};
use ebb_reclaim::{FetchLimit, LEASE_TIME};

use crate::{Discovery, FETCH_LIMIT_TIME, Vmm};

impl Discovery for RuntimeDir {
    fn guests(&self) -> Vec<Name> {
        // If the folder cannot be read for a moment, the guests that are known stay so.
        self.names().unwrap_or_default()
    }

    fn connect(&self, name: &Name) -> Arc<dyn Vmm> {
        Arc::new(Client::new(self, name.clone()))
    }
}

pub(crate) fn lease(bytes: u64) -> Lease {
    Lease { bytes, ttl_ms: LEASE_TIME.as_secs() * 1000 }
}

#[async_trait]
impl Vmm for Client {
    fn pid(&self) -> Result<Option<i32>, ClientError> {
        Self::pid(self)
    }

    async fn status(&self) -> Result<Status, ClientError> {
        Self::status(self).await
    }

    async fn lease_balloon(&self, bytes: u64) -> Result<(), ClientError> {
        match bytes {
            0 => self.release(Holder::Policy).await,
            _ => self.lease(Holder::Policy, lease(bytes)).await,
        }
    }

    async fn lease_protection(&self, bytes: u64) -> Result<(), ClientError> {
        self.protect(lease(bytes)).await
    }

    fn start_trim(&self) {
        let client = self.clone();
        tokio::spawn(async move {
            match client.trim().await {
                Ok(moved) => moved.warnings.iter().for_each(|warning| {
                    tracing::info!("{}: {}", client.name(), warning.escape_debug())
                }),
                Err(error) => tracing::debug!("{error}"),
            }
        });
    }

    async fn drop_lazy(&self) -> Result<(), ClientError> {
        Self::drop_lazy(self).await
    }

    async fn page_out(&self) -> Result<(), ClientError> {
        Self::page_out(self).await
    }

    async fn limit_fetching(&self, limit: Option<FetchLimit>) -> Result<(), ClientError> {
        let ttl_ms = limit.map_or(0, |_| FETCH_LIMIT_TIME.as_secs() * 1000);
        let FetchLimit { bytes, on_refault } =
            limit.unwrap_or(FetchLimit { bytes: 0, on_refault: false });
        Self::limit_fetching(self, ebb_api::FetchLimit { bytes, on_refault, ttl_ms }).await
    }

    fn was_killed(&self) -> bool {
        self.has_stale_socket()
    }
}
