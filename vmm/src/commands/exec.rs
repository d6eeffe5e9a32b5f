//! `ebb exec`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{bail, ensure};
use ebb_api::Client;
use ebb_api::firecracker::State;
use ebb_init::{Request, Run};
use tokio::time::timeout;

use crate::cli::UsageError;
use crate::display::printable;
use crate::job::CommandFlags;
use crate::job::session::{self, Streams};
use crate::signals::Termination;

/// A guest that is ending cuts its commands off before it has written out its disks.
const ENDING_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(client: &Client, flags: &CommandFlags) -> anyhow::Result<ExitCode> {
    let name = client.name();
    ensure!(
        !flags.command.is_empty(),
        UsageError(format!("name a command, as in `ebb exec {name} -- sh`"))
    );
    let status = client.status().await?;
    ensure!(
        status.has_init,
        "{name} does not run ebb's init, which only a guest of `ebb run --image` has; use its console or its network"
    );
    ensure!(
        status.state == State::Running || status.saving,
        "{name} is paused; resume it first, with `ebb resume {name}`"
    );
    let watch = client.watch_ending().await.ok();

    let run = Streams::Standard.describe(Run {
        arguments: flags.arguments(),
        context: flags.context(),
        ..Run::default()
    });
    let request = Request::Run(run.clone());
    let mut termination = Termination::new()?;
    let channel = tokio::select! {
        channel = ebb_control::init::call(async || Ok(client.vsock().await?), &request) => channel?,
        status = termination.received() => return Ok(status),
    };
    let status = session::follow(channel, &run, Streams::Standard, &mut termination, |_| true);
    if let Some(status) = status.await? {
        return Ok(status.into());
    }
    match timeout(ENDING_TIMEOUT, async { watch?.ending().await }).await {
        Ok(Some(ending)) => {
            bail!("{name} has ended before the command: {}", printable(&ending.message))
        }
        _ => bail!("the connection to the guest was lost"),
    }
}
