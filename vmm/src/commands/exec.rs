//! `ebb exec`.

use std::process::ExitCode;

use anyhow::ensure;
use ebb_api::Client;
use ebb_init::Run;
use ebb_jobs::Exec;

use crate::cli::{CommandFlags, UsageError};
use crate::job::Streams;
use crate::signals::Termination;

pub async fn run(client: &Client, flags: &CommandFlags) -> anyhow::Result<ExitCode> {
    ensure!(
        !flags.command.is_empty(),
        UsageError(format!("name a command, as in `ebb exec {} -- sh`", client.name()))
    );
    let guest = Exec::connect(client).await?;
    let mut run = Run { arguments: flags.arguments(), context: flags.context(), ..Run::default() };
    let streams = Streams::standard(&mut run);

    let mut termination = Termination::new()?;
    let command = tokio::select! {
        command = guest.start(run) => command?,
        status = termination.received() => return Ok(status),
    };
    match streams.follow(command, &mut termination, |_| true).await? {
        Some(status) => Ok(status.into()),
        None => Err(guest.explain_disconnect().await),
    }
}
