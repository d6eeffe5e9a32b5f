//! `ebb exec`.

use std::process::ExitCode;

use anyhow::ensure;
use ebb_api::Client;
use ebb_api::firecracker::State;
use ebb_init::{Request, Run};

use crate::cli::UsageError;
use crate::job::CommandFlags;
use crate::job::session::{self, Streams};
use crate::signals::Termination;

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
    ensure!(status.state == State::Running, "{name} is paused; resume it first");

    let run = Streams::Standard.describe(Run {
        arguments: flags.arguments(),
        context: flags.context(),
        ..Run::default()
    });
    let (request, mut termination) = (Request::Run(run.clone()), Termination::new()?);
    let channel = tokio::select! {
        channel = ebb_control::init::call(async || Ok(client.vsock().await?), &request) => channel?,
        status = termination.received() => return Ok(status),
    };
    Ok(session::follow(channel, &run, Streams::Standard, &mut termination).await?.into())
}
