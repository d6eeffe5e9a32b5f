//! A job of `ebb run`: connects it to this process's streams and signals, and chooses the exit
//! status.

mod streams;

use std::cell::Cell;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::anyhow;
use ebb_control::Instance;
use ebb_jobs::{Event, Job, Outcome, Supervisor};

pub use self::streams::Streams;
use crate::detach::Parent;
use crate::display::printable;
use crate::ending::{self, ENDED_BY_SIGNAL, PANIC_STATUS};
use crate::signals::{Interrupted, Termination};

/// How much of the console an error quotes.
const QUOTED_LINES: usize = 12;
const QUOTED_LINE_CHARS: usize = 300;

/// A failure in a clone of a job. Its exit status is 125, as it would have been in the job itself.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct JobFailure(anyhow::Error);

/// Runs the guest to its end, and returns the exit status.
///
/// `parent` is given with `--detach`. The command then gets no input, and `keeps_input_open` says
/// whether its standard input stays open or ends at once.
pub async fn run(
    instance: &Instance,
    mut job: Job,
    parent: Option<Parent>,
    keeps_input_open: bool,
    termination: &mut Termination,
) -> anyhow::Result<ExitCode> {
    let is_detached = parent.is_some();
    let streams = job.command.as_mut().map(|run| match instance.log().filter(|_| is_detached) {
        Some(log) => Streams::Log { log: Arc::clone(log), keeps_input_open },
        None => Streams::standard(run),
    });
    let supervisor = Supervisor::new(Arc::clone(&instance.vm), job);

    // The signal for which this process ends the guest, if any.
    let stop_signal = Cell::new(None);
    let stop = |signal| {
        stop_signal.set(Some(signal));
        Event::Stopped(ENDED_BY_SIGNAL)
    };
    // `SIGTERM` to a detached VMM shuts the guest down instead of being forwarded, because the
    // sender wants the VMM to end even if the command ignores that signal.
    let should_forward = |signal: u8| {
        let stops_guest = is_detached && i32::from(signal) == libc::SIGTERM;
        if stops_guest {
            stop_signal.set(Some(signal));
            supervisor.shut_down(ENDED_BY_SIGNAL);
        }
        !stops_guest
    };
    let follow = async {
        let command = tokio::select! {
            command = supervisor.start() => command?,
            signal = termination.next() => return Ok(stop(signal)),
        };
        if let Some(parent) = parent {
            parent.release(instance)?;
        }
        let Some((command, streams)) = command.zip(streams) else {
            // There is no command to follow, so only a signal is left to wait for.
            return Ok(stop(termination.next().await));
        };
        let status = streams.follow(command, termination, should_forward).await?;
        Ok(status.map_or(Event::Disconnected, Event::Exited))
    };
    let event = supervisor.watch(async { follow.await.unwrap_or_else(event_for_error) }).await;

    let ending = tokio::select! {
        ending = ending::wait(instance, termination) => ending?,
        never = supervisor.end_guest(&event) => never,
    };
    let status = supervisor.outcome(event, &ending).and_then(|outcome| match outcome {
        Outcome::Exited(status) => Ok(status.into()),
        Outcome::NoStatus => ending::report(&ending, stop_signal.get(), PANIC_STATUS),
        Outcome::EndedEarly(message) => Err(with_console(instance, message)),
    });
    status.map_err(|error| match supervisor.runs_saved_command() {
        true => JobFailure(error).into(),
        false => error,
    })
}

fn event_for_error(error: anyhow::Error) -> Event {
    if error.is::<Interrupted>() { Event::Abandoned(error) } else { Event::Error(error) }
}

/// Adds the end of the console to a message, if the user has not seen the console. That is where
/// the kernel or the init says why the guest has ended.
fn with_console(instance: &Instance, message: String) -> anyhow::Error {
    let log = instance.log().filter(|_| !crate::detach::has_detached());
    let console = log.map(|log| log.contents()).unwrap_or_default();
    let lines: Vec<String> = String::from_utf8_lossy(&console)
        .lines()
        .map(|line| printable(line).chars().take(QUOTED_LINE_CHARS).collect())
        .collect();
    match &lines[lines.len().saturating_sub(QUOTED_LINES)..] {
        [] => anyhow!(message),
        last => anyhow!("{message}; its console ends with:\n  {}", last.join("\n  ")),
    }
}
