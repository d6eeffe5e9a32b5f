//! `ebb trim`: squeezes the guest's page cache out with the balloon, and lets go again.
//!
//! The squeeze is a lease, so a guest is released even if this command is killed.

use std::io::Write;
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, bail, ensure};
use ebb_api::{Client, Holder, Lease, Status};
use ebb_units::Size;

use super::progress::{POLL_PERIOD, Watch, bar, follow};
use crate::signals::Termination;

const LEASE_MS: u64 = 10_000;
/// The guest keeps this much available, or a hundredth of its size if that is more. Linux has taken
/// its own reserves off that figure already.
const MIN_RESERVE: Size = Size::mib(12);
/// A step smaller than this is not worth taking.
const MIN_STEP: Size = Size::mib(4);

pub async fn run(client: &Client) -> anyhow::Result<ExitCode> {
    let mut termination = Termination::new()?;
    let status = client.status().await?;
    trim(client, status, &mut termination)
        .await
        .map_err(|error| super::if_stopped(error, "trimmed"))
}

async fn trim(
    client: &Client,
    status: Status,
    termination: &mut Termination,
) -> anyhow::Result<ExitCode> {
    let name = client.name();
    if let Some(reason) = super::cannot_move(&status) {
        bail!("cannot trim {name}: {reason}");
    }
    ensure!(
        status.balloon.driver.is_some_and(|driver| driver.statistics && driver.deflate_on_oom),
        "cannot trim {name} safely: its balloon lacks statistics or deflate_on_oom; turn both on in its config file"
    );

    let before = fresh_status(client).await?;
    let outcome = tokio::select! {
        outcome = squeeze(client, before.clone()) => Ok(outcome),
        status = termination.received() => Err(status),
    };
    let released = client.release(Holder::Trim).await;
    match outcome {
        Ok(outcome) => outcome.and(Ok(released?))?,
        Err(status) => return Ok(status),
    }
    let after = tokio::select! {
        after = async { follow(client, "letting go").await?; fresh_status(client).await } => after?,
        status = termination.received() => return Ok(status),
    };

    let change = |read: fn(&Status) -> Option<u64>| match read(&before).zip(read(&after)) {
        Some((before, after)) => format!("went from {} to {}", Size(before), Size(after)),
        None => "is unknown".into(),
    };
    let (cache, resident) = (change(cache), change(|status| status.resident_bytes));
    writeln!(std::io::stdout(), "{name}: page cache {cache}, and host memory {resident}")?;
    Ok(ExitCode::SUCCESS)
}

fn cache(status: &Status) -> Option<u64> {
    status.statistics?.cache_bytes
}

/// How much more the balloon can take. That is judged by available memory, since the cache figure
/// includes tmpfs and locked pages. A guest with no cache is left alone.
fn room(status: &Status) -> Option<u64> {
    let statistics = status.statistics?;
    let reserve = MIN_RESERVE.0.max(status.memory_bytes / 100);
    let limit = status.memory_bytes.saturating_sub(status.balloon.actual_bytes);
    let has_cache = cache(status).is_some_and(|cache| cache >= MIN_STEP.0);
    Some(if has_cache { statistics.available_bytes?.min(limit).saturating_sub(reserve) } else { 0 })
}

async fn squeeze(client: &Client, mut status: Status) -> anyhow::Result<()> {
    let room = |status: &Status| {
        room(status).context("the guest does not say how much memory is available")
    };
    let start = status.balloon.actual_bytes;
    let bar = bar("squeezing", room(&status)?);
    // A guest that refills its cache as fast as it loses it would otherwise never be done.
    let mut watch = Watch::new();
    while room(&status)? >= MIN_STEP.0 && !watch.has_stalled(room(&status)? / MIN_STEP.0) {
        // Half at a time, so that the guest's figures are read again well before it is short.
        let step = (room(&status)? / 2).max(MIN_STEP.0);
        let lease =
            Lease { bytes: (status.balloon.actual_bytes + step) >> 21 << 21, ttl_ms: LEASE_MS };
        let mut progress = Watch::new();
        while status.balloon.actual_bytes < lease.bytes {
            if progress.has_stalled(lease.bytes - status.balloon.actual_bytes) {
                tracing::warn!("the guest stopped giving up memory, so the trim ends early");
                return Ok(());
            }
            client.lease(Holder::Trim, lease).await?;
            tokio::time::sleep(POLL_PERIOD).await;
            status = client.status().await?;
            bar.set_position(status.balloon.actual_bytes.saturating_sub(start));
        }
        status = fresh_status(client).await?;
    }
    Ok(())
}

/// A status whose statistics the guest gave after this was called.
async fn fresh_status(client: &Client) -> anyhow::Result<Status> {
    let (asked, mut watch) = (Instant::now(), Watch::new());
    loop {
        let waited = asked.elapsed().as_millis();
        let status = client.status().await?;
        if status.statistics.is_some_and(|statistics| u128::from(statistics.age_ms) <= waited) {
            return Ok(status);
        }
        ensure!(
            !watch.has_stalled(0),
            "{} has stopped giving statistics; see whether it is hung",
            client.name()
        );
        tokio::time::sleep(POLL_PERIOD).await;
    }
}
