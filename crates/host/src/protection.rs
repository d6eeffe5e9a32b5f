//! Renews one guest's lease on `memory.low`.
//!
//! This runs apart from the guest's polls. Those wait for page table walks and for swap, so they are slowest just
//! when the guest most needs its protection. The balloon's lease is renewed by the polls, because it should expire
//! if they stop.

use std::time::Duration;

use ebb_api::{ClientError, Name};
use ebb_reclaim::LEASE_TIME;
use tokio::sync::watch::Receiver;
use tokio::time::timeout;

use crate::shared::Shared;
use crate::{Gap, Vmm};

const RENEWAL_PERIOD: Duration = Duration::from_secs(LEASE_TIME.as_secs() / 3);

/// Returns when the sender of `wanted` has been dropped, and the lease has been given up.
pub(crate) async fn renew(shared: &Shared, name: &Name, vmm: &dyn Vmm, mut wanted: Receiver<u64>) {
    let (mut may_be_held, mut is_open) = (false, true);
    while is_open {
        is_open = if may_be_held {
            !matches!(timeout(RENEWAL_PERIOD, wanted.changed()).await, Ok(Err(_)))
        } else {
            wanted.changed().await.is_ok()
        };
        let bytes = if is_open { *wanted.borrow_and_update() } else { 0 };
        if bytes == 0 && !may_be_held {
            continue;
        }
        let outcome = vmm.lease_protection(bytes).await;
        match &outcome {
            Err(error) if vmm.kind().is_some() => {
                tracing::debug!("{error}");
                shared.notices.warn_once(Gap::ManagedProtection, Some(name));
            }
            Err(ClientError::Refused(..)) => shared.notices.warn_once(Gap::Protection, Some(name)),
            Err(error) => tracing::debug!("{error}"),
            Ok(()) => {}
        }
        may_be_held = bytes > 0;
        shared.with_guest(name, |guest| guest.protected = outcome.map_or(0, |()| bytes));
    }
}
