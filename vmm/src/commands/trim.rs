//! `ebb trim`: has the guest's init drop its page cache, or else pushes that out with the balloon.
//!
//! The balloon's target is a lease, so the guest is released even if this command is killed.

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use ebb_api::{Client, Holder, Status};
use ebb_units::Size;

use super::progress::{POLL_PERIOD, bar, cannot_move, follow, if_stopped, status_after_save};
use crate::signals::Termination;

const STATISTICS_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(client: &Client, uses_balloon: bool) -> anyhow::Result<ExitCode> {
    let status = status_after_save(client).await?;
    let outcome = match status.can_trim_itself() && !uses_balloon {
        true => by_init(client, &status).await,
        false => by_balloon(client, &status).await,
    };
    outcome.map_err(|error| if_stopped(error, "trimmed"))
}

async fn by_init(client: &Client, before: &Status) -> anyhow::Result<ExitCode> {
    for warning in client.trim().await?.warnings {
        tracing::warn!("{}: {}", client.name(), warning.escape_debug());
    }
    report(client, before, &client.status().await?)
}

async fn by_balloon(client: &Client, status: &Status) -> anyhow::Result<ExitCode> {
    let name = client.name();
    if let Some(reason) = cannot_move(status) {
        bail!("cannot trim {name}: {reason}");
    }
    if let Some(reason) = status.balloon_obstacle() {
        bail!("cannot trim {name}: {reason}");
    }
    let remedy = if status.managed.is_some() {
        "`ebb doctor` has the line to add"
    } else {
        "turn both on in its config file"
    };
    ensure!(
        status.can_trim() == Some(true),
        "cannot trim {name} safely: its balloon lacks statistics or deflate_on_oom; {remedy}"
    );
    let before = fresh_status(client).await?;
    ensure!(
        before.statistics.is_some_and(|statistics| statistics.available_bytes.is_some()),
        "cannot trim {name}: the guest does not say how much memory is available"
    );

    // From here on, the lease must be released before exiting.
    let (mut termination, bar) = (Termination::new()?, bar("trimming", 0));
    let show = move |taken: u64, remaining| {
        bar.set_length(taken.saturating_add(remaining));
        bar.set_position(taken);
    };
    let outcome = tokio::select! {
        outcome = ebb_host::trim(client, before.clone(), show) => Ok(outcome),
        status = termination.received() => Err(status),
    };
    let released = client.release(Holder::Trim).await;
    match outcome {
        Ok(outcome) => outcome.and(released)?,
        Err(status) => return Ok(status),
    }
    let after = tokio::select! {
        after = async { follow(client, "deflating").await?; fresh_status(client).await } => after?,
        status = termination.received() => return Ok(status),
    };
    report(client, &before, &after)
}

fn report(client: &Client, before: &Status, after: &Status) -> anyhow::Result<ExitCode> {
    let name = client.name();
    let change = |read: fn(&Status) -> Option<u64>| match read(before).zip(read(after)) {
        Some((before, after)) => format!("went from {} to {}", Size(before), Size(after)),
        None => "is unknown".into(),
    };
    let (cache, resident) =
        (change(|status| status.statistics?.cache_bytes), change(|status| status.resident_bytes));
    writeln!(std::io::stdout(), "{name}: page cache {cache}, and host memory {resident}")?;
    Ok(ExitCode::SUCCESS)
}

/// A status whose statistics the guest gave after this was called.
async fn fresh_status(client: &Client) -> anyhow::Result<Status> {
    let asked = Instant::now();
    loop {
        let waited = asked.elapsed().as_millis();
        let status = client.status().await?;
        if status.statistics.is_some_and(|statistics| u128::from(statistics.age_ms) <= waited) {
            return Ok(status);
        }
        ensure!(
            asked.elapsed() < STATISTICS_TIMEOUT,
            "{} has stopped giving statistics; see whether it is hung",
            client.name()
        );
        tokio::time::sleep(POLL_PERIOD).await;
    }
}
