//! A guest that runs ebb's init, from its boot to the exit status of its command.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{bail, ensure};
use ebb_api::{Ending, EndingKind};
use ebb_control::{Origin, Vm};
use ebb_init::{Feature, Request, Setup};
use ebb_machine::Exit;
use ebb_snapshot::MODULES_DISK;

use crate::command::warn_of_oom;
use crate::{Command, Job};

/// How long to keep reading a command's output once the guest has ended.
const LAST_OUTPUT_TIME: Duration = Duration::from_millis(200);

/// Takes a booted VM through its job.
pub struct Supervisor {
    vm: Arc<Vm>,
    job: Job,
    /// Whether the guest has been set up, and its command has started.
    is_ready: AtomicBool,
    /// Whether the caller has asked for the guest to end.
    is_stopped: AtomicBool,
}

/// Why the job is over.
pub enum Event {
    /// The command has exited with this status.
    Exited(u8),
    /// The command could not be started, or cannot be followed any longer.
    Error(anyhow::Error),
    /// The caller has given up on the command. Unlike an error, this is reported whatever the guest says.
    Abandoned(anyhow::Error),
    /// The init has hung up, as it does when it kills every process.
    Disconnected,
    /// The caller wants the guest to end, for this reason.
    Stopped(&'static str),
    /// A disk is full or has failed, and the job does not wait for that to pass.
    DiskProblem(String),
    /// The guest has powered off, reset or crashed.
    GuestEnded,
}

/// How a job has ended, unless ebb itself has failed.
pub enum Outcome {
    /// The command, or the one that a clone was saved with, has exited with this status.
    Exited(u8),
    /// There is no command to give a status, or the guest was stopped first. How the guest has
    /// ended says it all.
    NoStatus,
    /// The guest has ended before its command did, as this message says. Its console may show why.
    EndedEarly(String),
}

impl Supervisor {
    /// `vm` must run ebb's init.
    pub fn new(vm: Arc<Vm>, job: Job) -> Self {
        Self { vm, job, is_ready: AtomicBool::new(false), is_stopped: AtomicBool::new(false) }
    }

    fn has_command(&self) -> bool {
        self.job.command.is_some()
    }

    /// Whether this is a clone that has no command of its own, and finishes the one it was saved with.
    pub fn runs_saved_command(&self) -> bool {
        self.vm.init_state().has_saved_command && !self.has_command()
    }

    /// Sets the guest up, and starts its command if it has one. This waits for as long as the guest boots.
    pub async fn start(&self) -> anyhow::Result<Option<Command>> {
        let Job { defaults, command, stop_signal, volumes, network, .. } = &self.job;
        let is_restored = self.vm.config.origin == Origin::Snapshot;
        let disks = &self.vm.config.machine.disks;
        let modules_disk = disks.iter().zip(0..).find(|(disk, _)| disk.id == MODULES_DISK);
        let setup = Setup {
            hostname: self.vm.config.name.to_string(),
            defaults: defaults.clone(),
            addresses: network.addresses.clone(),
            gateway: network.gateway,
            nameservers: network.nameservers.clone(),
            resolver_options: network.resolver_options.clone(),
            hosts: network.hosts.clone(),
            has_command: command.is_some(),
            stop_signal: *stop_signal,
            modules_disk: modules_disk.filter(|_| !is_restored).map(|(_, index)| index),
            volumes: volumes.clone(),
            pod: self.job.pod.clone(),
            ..Setup::default()
        };
        self.vm.set_up_init(setup).await?;
        if let Some(error) = &self.job.template_error {
            let remedy = if self.job.pod.is_some() { "" } else { "; --cold skips the attempt" };
            tracing::warn!(
                "the guest has booted, since no template could be made: {error:#}{remedy}"
            );
        }
        let mut wanted = vec![Feature::Reseed];
        wanted.extend(self.vm.needs_shutdown().then_some(Feature::UnmountDisks));
        wanted.extend(self.vm.config.machine.taps().next().map(|_| Feature::ChangeMac));
        self.warn_unless_init_has(&wanted);
        let command = match command {
            Some(run) => Some(Command(self.vm.call_init(&Request::Run(run.clone())).await?)),
            None => None,
        };
        self.is_ready.store(true, Relaxed);
        Ok(command)
    }

    fn warn_unless_init_has(&self, features: &[Feature]) {
        if let Some(Err(message)) = self.vm.config.init.map(|version| version.require(features)) {
            tracing::warn!("{message}");
        }
    }

    /// Runs `follow`, in which the caller starts the job and follows its command, until that returns
    /// or the guest or one of its disks ends the job.
    pub async fn watch(&self, follow: impl Future<Output = Event>) -> Event {
        let vm = &self.vm;
        let guest_ends = async {
            vm.machine.exited().await;
            if self.has_command() {
                tokio::time::sleep(LAST_OUTPUT_TIME).await;
            }
        };
        let disk_problem = async {
            // A guest that has no command at all is not a job, and waits for space.
            if !self.has_command() {
                vm.wait_for_init(|init| init.has_saved_command).await;
            }
            vm.machine.io.disk_health.problem().await
        };
        tokio::select! {
            // Once a disk has failed, the command's exit status cannot be trusted.
            biased;
            cause = disk_problem, if !self.job.waits_for_disk_space => Event::DiskProblem(cause),
            event = follow => event,
            () = guest_ends => Event::GuestEnded,
        }
    }

    /// Starts an orderly shutdown while the caller goes on following the command.
    pub fn shut_down(&self, reason: &'static str) {
        if !self.is_stopped.swap(true, Relaxed) {
            self.vm.shut_down(reason);
        }
    }

    /// Ends the guest after `event`, and first lets it write out the disks that outlive it. This
    /// never returns: poll it beside [`Instance::finish`](ebb_control::Instance::finish).
    pub async fn end_guest<T>(&self, event: &Event) -> T {
        let vm = &self.vm;
        // The init reports the status of a saved command only at the end of an orderly shutdown.
        let end = |reason| match vm.init_state().has_saved_command {
            true => vm.shut_down(reason),
            false => vm.end(reason),
        };
        let may_be_sending = !vm.config.machine.interfaces.is_empty();
        match event {
            // The init shuts the guest down by itself once the main command has exited. It first
            // lets the job's connections deliver what was written to them.
            Event::Exited(_) if vm.needs_shutdown() || vm.is_stopping() || may_be_sending => {
                self.await_flush().await
            }
            Event::Exited(_) => vm.machine.end(Exit::PowerOff),
            Event::Error(_) | Event::Abandoned(_) => {
                end("the guest was ended, because ebb has left its command");
            }
            Event::Disconnected => end("the connection to the guest's command was lost"),
            Event::Stopped(reason) => {
                self.is_stopped.store(true, Relaxed);
                end(reason);
            }
            Event::DiskProblem(_) => vm.force_off("the job was ended, because of its disk"),
            Event::GuestEnded => {}
        }
        pending().await
    }

    /// Waits for the init to write out the disks. A job that would not wait for space on the host
    /// while its command ran does not wait for it now either.
    async fn await_flush(&self) {
        let health = &self.vm.machine.io.disk_health;
        let give_up = async {
            if !self.job.waits_for_disk_space {
                health.problem().await;
                health.give_up();
            }
        };
        tokio::join!(self.vm.wait_for_flush(), give_up);
    }

    /// The result of the job, from why it was over and from how its guest has then ended.
    pub fn outcome(&self, event: Event, ending: &Ending) -> anyhow::Result<Outcome> {
        let init = self.vm.init_state();
        // How the command that a clone was saved with has ended.
        let saved = init.ended.filter(|_| init.has_saved_command).unwrap_or_default();
        let has_failed = matches!(ending.kind, EndingKind::Panicked | EndingKind::Failed);
        let exited = |status: u8| {
            ensure!(!has_failed, "the command exited with status {status}, but {}", ending.message);
            tracing::info!("the command exited with status {status}");
            Ok(Outcome::Exited(status))
        };
        let is_ready = self.is_ready.load(Relaxed);
        match (event, saved.status) {
            (Event::DiskProblem(cause), _) => bail!("the job was ended, because {cause}"),
            (Event::Exited(status), _) => exited(status),
            (_, Some(status)) if !self.has_command() => {
                saved.out_of_memory.iter().for_each(|line| warn_of_oom(line));
                exited(status)
            }
            (Event::Abandoned(error), _) | (Event::Error(error), None) => {
                if has_failed {
                    tracing::error!("{}", ending.message);
                }
                Err(error)
            }
            _ if self.is_stopped.load(Relaxed) => Ok(Outcome::NoStatus),
            (_, Some(status)) => bail!(
                "the guest has ended before this command, because the one that it was saved with exited with status {status}"
            ),
            _ if self.has_command() || init.has_saved_command || !is_ready => {
                let when = if is_ready { "before its command" } else { "before it was ready" };
                Ok(Outcome::EndedEarly(match ending.kind {
                    EndingKind::ShutDown | EndingKind::SilentReset => {
                        format!("{} {when}", ending.message)
                    }
                    _ => ending.message.clone(),
                }))
            }
            _ => {
                // A guest that powers off unasked has probably finished a saved command.
                if ending.kind == EndingKind::ShutDown && !self.vm.is_stopping() {
                    self.warn_unless_init_has(&[Feature::ReportEnding]);
                }
                Ok(Outcome::NoStatus)
            }
        }
    }
}
