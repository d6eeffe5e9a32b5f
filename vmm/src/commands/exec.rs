//! `ebb exec`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use ebb_api::Client;
use ebb_init::Run;
use ebb_jobs::Exec;
use tokio::time::Instant;

use crate::cli::{ExecArgs, UsageError};
use crate::ending::expiry;
use crate::exit_status::TIMED_OUT;
use crate::job::{KILL_DELAY, Streams};
use crate::signals::Termination;

/// How long to wait for a command that has been sent `SIGKILL`, since its guest may not answer.
const LAST_WAIT: Duration = Duration::from_secs(5);

pub async fn run(client: &Client, args: &ExecArgs) -> anyhow::Result<ExitCode> {
    let flags = &args.command;
    ensure!(
        !flags.command.is_empty(),
        UsageError(format!("name a command, as in `ebb exec {} -- sh`", client.name()))
    );
    let context = flags.context()?;
    let mut run =
        Run { arguments: flags.arguments(), context, is_detached: args.detach, ..Run::default() };
    let guest = Exec::connect(client).await?;
    if args.detach {
        return guest.start(run).await.map(|_| ExitCode::SUCCESS);
    }
    let deadline = args.timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let streams = Streams::standard(&mut run, flags, !args.no_stdin).with_deadline(deadline);

    let mut termination = Termination::new()?;
    let command = tokio::select! {
        command = guest.start(run) => command?,
        status = termination.received() => return Ok(status),
        () = expiry(args.timeout) => return Ok(timed_out()),
    };
    let status = tokio::select! {
        status = streams.follow(command, &mut termination, |_| true) => status?,
        () = expiry(args.timeout.map(|timeout| timeout.saturating_add(KILL_DELAY + LAST_WAIT))) => None,
    };
    match status {
        _ if deadline.is_some_and(|deadline| Instant::now() >= deadline) => Ok(timed_out()),
        Some(status) => Ok(status.into()),
        None => Err(guest.explain_disconnect().await),
    }
}

fn timed_out() -> ExitCode {
    tracing::warn!("the command was ended, because its --timeout had passed");
    TIMED_OUT.into()
}
