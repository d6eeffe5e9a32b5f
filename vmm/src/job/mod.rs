//! A job of `ebb run`: connects it to this process's streams and signals, and chooses the exit
//! status.

mod streams;

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::anyhow;
use ebb_control::Instance;
use ebb_jobs::{Event, Job, Outcome, Supervisor};

pub use self::streams::{KILL_DELAY, Streams};
use crate::detach::Parent;
use crate::display::printable;
use crate::ending::{self, Conclusion, ENDED_BY_SIGNAL, ENDED_BY_TIMEOUT};
use crate::exit_status::{JobFailure, PANICKED};
use crate::signals::{Interrupted, Termination};

/// How much of the console an error quotes.
const QUOTED_LINES: usize = 12;
const QUOTED_LINE_CHARS: usize = 300;

/// Runs the guest to its end, and returns the exit status. `streams` are those of the job's command,
/// if it has one, and `parent` is given with `--detach`.
pub async fn run(
    instance: &Instance,
    job: Job,
    streams: Option<Streams>,
    parent: Option<Parent>,
    timeout: Option<Duration>,
    termination: &mut Termination,
) -> anyhow::Result<Conclusion> {
    let is_detached = parent.is_some();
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
    let mut has_timed_out = false;
    let stop_at_timeout = async {
        ending::expiry(timeout).await;
        has_timed_out = true;
        supervisor.shut_down(ENDED_BY_TIMEOUT);
        std::future::pending().await
    };
    let event = tokio::select! {
        event = supervisor.watch(async { follow.await.unwrap_or_else(event_for_error) }) => event,
        never = stop_at_timeout => never,
    };

    let ending = tokio::select! {
        ending = ending::wait(instance, termination) => ending?,
        never = supervisor.end_guest(&event) => never,
    };
    let status = supervisor.outcome(event, &ending).and_then(|outcome| match outcome {
        _ if has_timed_out && let Some(conclusion) = ending::after_timeout(&ending) => {
            Ok(conclusion)
        }
        Outcome::Exited(status) => Ok(Conclusion { status, reason: exit_reason(instance, status) }),
        Outcome::NoStatus => ending::report(&ending, stop_signal.get(), PANICKED),
        Outcome::EndedEarly(message) => Err(with_console(instance, message)),
    });
    status.map_err(|error| match supervisor.runs_saved_command() {
        true => JobFailure(error).into(),
        false => error,
    })
}

fn exit_reason(instance: &Instance, status: u8) -> String {
    match instance.vm.is_stopping() {
        true => format!("it was stopped, and its command exited with status {status}"),
        false => format!("its command exited with status {status}"),
    }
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
