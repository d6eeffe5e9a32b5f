//! A trim on an operator's request, which needs no running service.

use std::time::{Duration, Instant};

use ebb_api::{Client, ClientError, Holder, Status};
use ebb_reclaim::{ManualStep, ManualTrim, Reason};

use crate::ebb::lease;

const POLL_PERIOD: Duration = Duration::from_millis(100);

/// Inflates the guest's balloon until its page cache is gone. The caller gives up the lease of [`Holder::Trim`]
/// afterwards, or lets it expire. `on_progress` gets the bytes that the balloon has taken, and those still to take.
pub async fn trim(
    client: &Client,
    mut status: Status,
    mut on_progress: impl FnMut(u64, u64),
) -> Result<(), ClientError> {
    let (mut trim, started, initial) =
        (ManualTrim::default(), Instant::now(), status.balloon.actual_bytes);
    loop {
        match trim.step(started.elapsed(), &status.for_manual_trim()) {
            ManualStep::Hold { lease: bytes, remaining } => {
                on_progress(status.balloon.actual_bytes.saturating_sub(initial), remaining);
                client.lease(Holder::Trim, lease(bytes)).await?;
            }
            ManualStep::Release(Reason::Done) => return Ok(()),
            ManualStep::Release(reason) => {
                tracing::warn!("the trim ends early: {reason}");
                return Ok(());
            }
        }
        tokio::time::sleep(POLL_PERIOD).await;
        status = client.status().await?;
        if status
            .paging
            .woken_ms_ago
            .is_some_and(|age| Duration::from_millis(age) < started.elapsed())
        {
            tracing::warn!("the trim ends early: {}", Reason::Woken);
            return Ok(());
        }
    }
}
