//! A guest that runs ebb's init, from its boot to the exit status of its command.

use std::cell::Cell;
use std::future::pending;
use std::process::ExitCode;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{anyhow, bail, ensure};
use ebb_api::{Ending, EndingKind};
use ebb_control::Instance;
use ebb_control::init::Channel;
use ebb_init::{Context, Request, Run, Setup};
use ebb_machine::Exit;

use super::NetworkFlags;
use super::session::{self, Streams};
use crate::detach::Parent;
use crate::ending::{self, ENDED_BY_SIGNAL, PANIC_STATUS};
use crate::signals::{Interrupted, Termination};

/// How long output that was on its way is waited for, once the guest has ended.
const LAST_OUTPUT_TIME: Duration = Duration::from_millis(200);
const QUOTED_LINES: usize = 12;

/// What the init is to do once the guest is up.
pub struct Job {
    /// `None` for a clone.
    pub defaults: Option<Context>,
    /// The command that the guest ends with, if there is one.
    pub arguments: Vec<Vec<u8>>,
    pub context: Context,
    /// Whether the command's standard input stays open when it is detached.
    pub awaits_input: bool,
}

/// A failure in a clone of a job. Its exit status is 125, as it would have been in the job itself.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct JobFailure(anyhow::Error);

/// Why ebb has stopped following the guest.
enum Event {
    /// The command has exited with this status.
    Exited(u8),
    /// The command could not be started, or cannot be followed any longer.
    Error(anyhow::Error),
    /// The init has hung up, as it does when it kills every process.
    Disconnected,
    /// ebb has got this signal, and has no command to pass it to.
    Signal(u8),
    /// A disk is full or has failed, under a job that somebody is waiting for.
    DiskProblem(String),
    GuestEnded,
}

struct Supervisor<'a> {
    instance: &'a Instance,
    streams: Streams,
    run: Run,
    is_ready: Cell<bool>,
    /// The signal for which ebb is ending the guest.
    signal: Cell<Option<u8>>,
}

/// Runs the guest to its end, and returns the exit status. `parent` waits for a guest with `--detach`.
pub async fn supervise(
    instance: &Instance,
    job: Job,
    network: &NetworkFlags,
    parent: Option<Parent>,
    termination: &mut Termination,
) -> anyhow::Result<ExitCode> {
    let Job { defaults, arguments, context, awaits_input } = job;
    let is_detached = parent.is_some();
    let streams = match instance.log().filter(|_| is_detached) {
        Some(log) => Streams::Log { log: log.clone(), awaits_input },
        None => Streams::Standard,
    };
    let run = streams.describe(Run { arguments, context, is_main: true, ..Run::default() });
    let supervisor =
        Supervisor { instance, streams, run, is_ready: Cell::new(false), signal: Cell::new(None) };

    let vm = &instance.vm;
    let guest_ends = async {
        vm.machine.exited().await;
        if supervisor.has_command() {
            tokio::time::sleep(LAST_OUTPUT_TIME).await;
        }
    };
    let disk_problem = async {
        if !supervisor.has_command() {
            vm.wait_for_init(|init| init.has_saved_command).await;
        }
        vm.machine.disk_health.problem().await
    };
    let event = tokio::select! {
        // Once a disk has failed, nothing that the command says can be trusted.
        biased;
        cause = disk_problem, if !is_detached => Event::DiskProblem(cause),
        event = supervisor.follow(defaults, network, parent, termination) => {
            event.unwrap_or_else(Event::Error)
        }
        () = guest_ends => Event::GuestEnded,
    };
    let ending = tokio::select! {
        ending = ending::wait(instance, termination) => ending?,
        never = supervisor.end_guest(&event) => never,
    };
    let outcome = supervisor.exit_status(event, &ending);
    let is_job = vm.init_state().has_saved_command && !supervisor.has_command();
    outcome.map_err(|error| if is_job { JobFailure(error).into() } else { error })
}

impl Supervisor<'_> {
    fn has_command(&self) -> bool {
        !self.run.arguments.is_empty()
    }

    async fn follow(
        &self,
        defaults: Option<Context>,
        network: &NetworkFlags,
        parent: Option<Parent>,
        termination: &mut Termination,
    ) -> anyhow::Result<Event> {
        let channel = tokio::select! {
            channel = self.start(defaults, network) => channel?,
            signal = termination.next() => return Ok(Event::Signal(signal)),
        };
        self.is_ready.set(true);
        let is_detached = parent.is_some();
        parent.map(|parent| parent.release(self.instance)).transpose()?;
        let Some(channel) = channel else { return Ok(Event::Signal(termination.next().await)) };
        // Whoever sends a detached VMM `SIGTERM` wants it to end, even if its command ignores that signal.
        let is_for_command = |signal: u8| {
            let stops_guest = is_detached && i32::from(signal) == libc::SIGTERM;
            if stops_guest && self.signal.replace(Some(signal)).is_none() {
                self.instance.vm.shut_down(ENDED_BY_SIGNAL);
            }
            !stops_guest
        };
        let streams = self.streams.clone();
        let status = session::follow(channel, &self.run, streams, termination, is_for_command);
        Ok(status.await?.map_or(Event::Disconnected, Event::Exited))
    }

    /// Sets the guest up, and starts its command if it has one.
    async fn start(
        &self,
        defaults: Option<Context>,
        network: &NetworkFlags,
    ) -> anyhow::Result<Option<Channel>> {
        let vm = &self.instance.vm;
        // A guest that boots reads the time from KVM, and a clone has only its parent's.
        let time =
            defaults.is_none().then(|| SystemTime::now().duration_since(UNIX_EPOCH)).transpose()?;
        let setup = Setup {
            hostname: vm.config.name.to_string(),
            time,
            defaults,
            addresses: network.ip.clone(),
            gateway: network.gateway,
            nameservers: network.dns.clone(),
            ..Setup::default()
        };
        vm.set_up_init(setup).await?;
        if !self.has_command() {
            return Ok(None);
        }
        vm.call_init(&Request::Run(self.run.clone())).await.map(Some)
    }

    /// Sees to it that the guest ends, and that it first writes out the disks that outlive it.
    async fn end_guest(&self, event: &Event) -> Ending {
        let vm = &self.instance.vm;
        // The status of a saved command comes only at the end of an orderly shutdown.
        let end = |reason| match vm.init_state().has_saved_command {
            true => vm.shut_down(reason),
            false => vm.end(reason),
        };
        match event {
            // The init is shutting down by itself.
            Event::Exited(_) if vm.needs_shutdown() || vm.is_stopping() => self.await_flush().await,
            Event::Exited(_) => vm.machine.end(Exit::PowerOff),
            Event::Error(_) => end("the guest was ended, because ebb has left its command"),
            Event::Disconnected => end("the connection to the guest's command was lost"),
            Event::Signal(signal) => {
                self.signal.set(Some(*signal));
                end(ENDED_BY_SIGNAL);
            }
            Event::DiskProblem(_) => vm.force_off("the job was ended, because of its disk"),
            Event::GuestEnded => {}
        }
        pending().await
    }

    /// A job in the foreground does not wait for room now either.
    async fn await_flush(&self) {
        let vm = &self.instance.vm;
        let give_up = async {
            if let Streams::Standard = self.streams {
                vm.machine.disk_health.problem().await;
                vm.machine.disk_health.give_up();
            }
        };
        tokio::join!(vm.wait_for_flush(), give_up);
    }

    fn exit_status(&self, event: Event, ending: &Ending) -> anyhow::Result<ExitCode> {
        let init = self.instance.vm.init_state();
        let saved = init.ended.filter(|_| init.has_saved_command).unwrap_or_default();
        let has_failed = matches!(ending.kind, EndingKind::Panicked | EndingKind::Failed);
        let exited = |status: u8| {
            ensure!(!has_failed, "the command exited with status {status}, but {}", ending.message);
            tracing::info!("the command exited with status {status}");
            Ok(status.into())
        };
        match (event, saved.status) {
            (Event::DiskProblem(cause), _) => bail!("the job was ended, because {cause}"),
            (Event::Exited(status), _) => exited(status),
            (_, Some(status)) if !self.has_command() => {
                saved.out_of_memory.iter().for_each(|line| session::warn_of_oom(line));
                exited(status)
            }
            (Event::Error(error), _) if error.is::<Interrupted>() || saved.status.is_none() => {
                if has_failed {
                    tracing::error!("{}", ending.message);
                }
                Err(error)
            }
            _ if self.signal.get().is_some() => {
                ending::report(ending, self.signal.get(), PANIC_STATUS)
            }
            (_, Some(status)) => bail!(
                "the guest has ended before this command, because the one that it was saved with exited with status {status}"
            ),
            _ if self.has_command() || init.has_saved_command || !self.is_ready.get() => {
                Err(self.ended_early(ending))
            }
            _ => {
                let has_ended_itself =
                    ending.kind == EndingKind::ShutDown && !self.instance.vm.is_stopping();
                if init.has_hung_up && has_ended_itself {
                    tracing::warn!(
                        "the snapshot's init is from an older ebb, and does not say how a command has ended"
                    );
                }
                ending::report(ending, None, PANIC_STATUS)
            }
        }
    }

    /// The user may not have seen the console, which is where a kernel or the init says why.
    fn ended_early(&self, ending: &Ending) -> anyhow::Error {
        let when = if self.is_ready.get() { "before its command" } else { "before it was ready" };
        let what = match ending.kind {
            EndingKind::ShutDown | EndingKind::SilentReset => format!("{} {when}", ending.message),
            _ => ending.message.clone(),
        };
        let log = self.instance.log().filter(|_| !crate::detach::has_detached());
        let console = log.map(|log| log.contents()).unwrap_or_default();
        let console = String::from_utf8_lossy(&console);
        let lines: Vec<_> = console
            .lines()
            .map(|line| crate::display::printable(line).chars().take(300).collect::<String>())
            .collect();
        match &lines[lines.len().saturating_sub(QUOTED_LINES)..] {
            [] => anyhow!(what),
            last => anyhow!("{what}; its console ends with:\n  {}", last.join("\n  ")),
        }
    }
}
