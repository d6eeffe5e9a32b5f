//! `ebb park` and `ebb wake`. The VMM does the work, and finishes it even if the command is killed.

use std::io::Write;

use ebb_api::{Client, ClientError, Moved};
use ebb_units::Size;

pub async fn park(client: &Client) -> anyhow::Result<()> {
    report(client, client.park().await)
}

pub async fn wake(client: &Client) -> anyhow::Result<()> {
    report(client, client.wake().await)
}

fn report(client: &Client, outcome: Result<Moved, ClientError>) -> anyhow::Result<()> {
    let name = client.name();
    let moved = outcome?;
    for warning in &moved.warnings {
        tracing::warn!("{name}: {}", warning.escape_debug());
    }
    let mut output = std::io::stdout();
    let figures = [moved.resident_before_bytes, moved.resident_bytes, moved.swapped_bytes];
    if figures == [None; 3] {
        return Ok(writeln!(
            output,
            "{name}: done; its VMM cannot measure its memory, so see `ebb ls`"
        )?);
    }
    let [before, after, swapped] = figures
        .map(|bytes| bytes.map_or("an unknown amount".into(), |bytes| Size(bytes).to_string()));
    Ok(writeln!(
        output,
        "{name}: host memory went from {before} to {after}, with {swapped} in swap"
    )?)
}
