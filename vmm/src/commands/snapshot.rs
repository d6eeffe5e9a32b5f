//! `ebb snapshot`.

use std::io::Write;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use ebb_api::Client;
use ebb_units::Size;

use crate::display::bar;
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
    let show_progress = move |written| {
        bar.set_length(estimate.max(written));
        bar.set_position(written);
    };
    let save = async {
        ebb_control::survive_file_size_limit();
        let vmm_pid = client.pid()?.context("cannot find the guest's process")?;
        let connect = async || Ok(client.snapshot_stream().await?);
        ebb_snapshot::folder::save(folder, vmm_pid, connect, show_progress).await
    };
    let written = tokio::select! {
        outcome = save => outcome.with_context(|| format!("cannot save {name}"))?,
        status = termination.received() => return Ok(status),
    };
    let live = Size(written);
    let size = Size(status.memory_bytes);
    writeln!(std::io::stdout(), "{name}: saved to {folder:?}, with {live} of its {size} in use")?;
    Ok(ExitCode::SUCCESS)
}
