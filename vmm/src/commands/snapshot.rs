//! `ebb snapshot`.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use ebb_api::Client;
use ebb_control::snapshot::folder;
use ebb_units::Size;

use super::progress::bar;
use crate::signals::Termination;

pub async fn run(client: &Client, folder: &Path, trims: bool) -> anyhow::Result<ExitCode> {
    if trims {
        let status = super::trim::run(client, false).await?;
        if status != ExitCode::SUCCESS {
            return Ok(status);
        }
        client.drop_lazy().await?;
    }
    let name = client.name();
    let status = client.status().await?;
    let estimate = status.resident_bytes.unwrap_or(0) + status.swapped_bytes.unwrap_or(0);
    let mut termination = Termination::new()?;
    let bar = bar("saving", estimate);
    let show = move |written| {
        bar.set_length(estimate.max(written));
        bar.set_position(written);
    };
    let written = tokio::select! {
        outcome = folder::save(client, folder, show) => outcome.with_context(|| format!("cannot save {name}"))?,
        status = termination.received() => return Ok(status),
    };
    let live = Size(written);
    let size = Size(status.memory_bytes);
    writeln!(std::io::stdout(), "{name}: saved to {folder:?}, with {live} of its {size} in use")?;
    Ok(ExitCode::SUCCESS)
}
