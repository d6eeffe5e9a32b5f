//! Keeps one guest's lease on `memory.low` alive.
//!
//! This runs beside the guest's looks. Those wait for page tables and for swap, and are slowest just when
//! the guest most needs its protection. The balloon's lease is different: it should lapse without them.

use std::time::Duration;

use ebb_api::{Client, ClientError};
use ebb_reclaim::LEASE_TIME;
use tokio::sync::watch::Receiver;
use tokio::time::timeout;

use crate::Service;
use crate::carry_out::lease;
use crate::notices::Gap;

const RENEWAL: Duration = Duration::from_secs(LEASE_TIME.as_secs() / 3);

/// Returns when the sender of `wanted` has gone, and the lease has been given up.
pub(crate) async fn keep(service: &Service, client: &Client, mut wanted: Receiver<u64>) {
    let (mut may_be_held, mut is_open) = (false, true);
    while is_open {
        is_open = if may_be_held {
            !matches!(timeout(RENEWAL, wanted.changed()).await, Ok(Err(_)))
        } else {
            wanted.changed().await.is_ok()
        };
        let bytes = if is_open { *wanted.borrow_and_update() } else { 0 };
        if bytes == 0 && !may_be_held {
            continue;
        }
        let outcome = client.protect(lease(bytes)).await;
        match &outcome {
            Err(ClientError::Refused(..)) => {
                service.notices.say(Gap::Protection, Some(client.name()))
            }
            Err(error) => tracing::debug!("{error}"),
            Ok(()) => {}
        }
        may_be_held = bytes > 0;
        service.with_record(client.name(), |record| {
            record
                .iter_mut()
                .for_each(|record| record.protected = outcome.as_ref().map_or(0, |()| bytes));
        });
    }
}
