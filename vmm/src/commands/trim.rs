//! `ebb trim`: has the guest's init drop the page cache, or else evicts the cache by inflating the
//! balloon.
//!
//! The VMM cancels a balloon trim when its client hangs up, so the balloon is deflated even if this
//! command is killed.

use std::io::Write;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use ebb_api::{Client, Order, Status};
use ebb_reclaim::{Action, Reason};
use ebb_units::Size;

use super::progress::{POLL_PERIOD, cannot_move, reword_if_stopped, status_after_save};
use crate::display::bar;

const STATISTICS_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(client: &Client, uses_balloon: bool) -> anyhow::Result<ExitCode> {
    let status = status_after_save(client).await?;
    let outcome = match status.can_trim_itself() && !uses_balloon {
        true => by_init(client, &status).await,
        false => by_balloon(client, &status).await,
    };
    outcome.map_err(|error| reword_if_stopped(error, "trimmed"))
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
        status.balloon.can_trim() == Some(true),
        "cannot trim {name} safely: its balloon lacks statistics or deflate_on_oom; {remedy}"
    );
    let before = fresh_status(client).await?;
    ensure!(
        before.statistics.is_some_and(|statistics| statistics.available_bytes.is_some()),
        "cannot trim {name}: the guest does not say how much memory is available"
    );

    let ended = tokio::select! {
        ended = client.reclaim(Order::all(Action::Trim)) => ended?,
        never = show_progress(client, &before) => match never {},
    };
    if ended.reason != Reason::Done {
        tracing::warn!("the trim ends early: {}", ended.reason);
    }
    report(client, &before, &fresh_status(client).await?)
}

/// Shows a bar that follows the balloon's growth. The caller drops this future when the trim ends.
async fn show_progress(client: &Client, before: &Status) -> std::convert::Infallible {
    let bar =
        bar("trimming", before.statistics.and_then(|stats| stats.available_bytes).unwrap_or(0));
    // Answering a status request takes CPU time from the guest, so there is no polling while the
    // bar is hidden.
    while !bar.is_hidden()
        && let Ok(status) = client.status().await
    {
        bar.set_position(status.balloon.actual_bytes.saturating_sub(before.balloon.actual_bytes));
        tokio::time::sleep(POLL_PERIOD).await;
    }
    std::future::pending().await
}

fn report(client: &Client, before: &Status, after: &Status) -> anyhow::Result<ExitCode> {
    let name = client.name();
    let change = |read: fn(&Status) -> Option<u64>| match read(before).zip(read(after)) {
        Some((before, after)) => format!("went from {} to {}", Size(before), Size(after)),
        None => "is unknown".into(),
    };
    let cache = change(|status| status.statistics?.cache_bytes);
    let resident = change(|status| status.resident_bytes);
    writeln!(std::io::stdout(), "{name}: page cache {cache}, and host memory {resident}")?;
    Ok(ExitCode::SUCCESS)
}

/// Polls until the status has balloon statistics that the guest sent after this call began.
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
