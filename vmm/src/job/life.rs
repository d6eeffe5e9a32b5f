//! A guest that runs ebb's init, from its boot to the exit status of its command.

use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{anyhow, bail, ensure};
use ebb_control::{Instance, Vm};
use ebb_init::{Context, Request, Run, Setup};
use ebb_machine::Exit;

use super::NetworkFlags;
use super::session::{self, Streams};
use crate::detach::Parent;
use crate::signals::{Interrupted, Termination};

/// How long output that was on its way is waited for, once the guest has ended.
const LAST_OUTPUT_TIME: Duration = Duration::from_millis(200);
/// How long a guest gets to shut down when its command has been left.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(30);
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

/// Returns the command's exit status. `None` means that the guest is ready, and has no command.
pub async fn supervise(
    instance: &Instance,
    job: Job,
    network: &NetworkFlags,
    parent: &mut Option<Parent>,
    termination: &mut Termination,
) -> anyhow::Result<Option<ExitCode>> {
    let (vm, Job { defaults, arguments, context, awaits_input }) = (&instance.vm, job);
    let streams = match instance.log().filter(|_| parent.is_some()) {
        Some(log) => Streams::Log { log: log.clone(), awaits_input },
        None => Streams::Standard,
    };
    let run = streams.describe(Run { arguments, context, is_main: true, ..Run::default() });
    let start = async {
        // A guest that boots reads the time from KVM, and a clone has only its parent's.
        let time =
            defaults.is_none().then(|| SystemTime::now().duration_since(UNIX_EPOCH)).transpose()?;
        let (hostname, NetworkFlags { ip, gateway, dns }) = (vm.config.name.to_string(), network);
        let setup = Setup {
            hostname,
            time,
            defaults,
            addresses: ip.clone(),
            gateway: *gateway,
            nameservers: dns.clone(),
        };
        vm.call_init(&Request::SetUp(setup)).await?;
        if run.arguments.is_empty() {
            Ok(None)
        } else {
            vm.call_init(&Request::Run(run.clone())).await.map(Some)
        }
    };
    let ended = async |when| {
        let exit = vm.machine.exited().await;
        tokio::time::sleep(LAST_OUTPUT_TIME).await;
        ended_early(instance, exit, when)
    };
    let channel = tokio::select! {
        channel = start => channel?,
        error = ended("before it was ready") => return Err(error),
        status = termination.received() => return Ok(Some(status)),
    };
    parent.take().map(|parent| parent.release(instance)).transpose()?;
    let Some(channel) = channel else { return Ok(None) };
    let outcome = tokio::select! {
        outcome = session::follow(channel, &run, streams, termination) => outcome,
        error = ended("before its command") => return Err(error),
    };
    if vm.must_power_off() {
        await_power_off(vm, outcome.is_err(), termination).await?;
    }
    let status = outcome?;
    tracing::info!("the command exited with status {status}");
    Ok(Some(status.into()))
}

/// `is_left` is whether the command may still be running.
async fn await_power_off(
    vm: &Arc<Vm>,
    is_left: bool,
    termination: &mut Termination,
) -> anyhow::Result<()> {
    const UNWRITTEN: &str =
        "the guest was ended before it had shut down, so its disks may lack its last writes";
    if is_left {
        vm.ask_init_to_shut_down();
    }
    tokio::select! {
        exit = vm.machine.exited() => ensure!(exit == Exit::PowerOff, UNWRITTEN),
        () = tokio::time::sleep(LEAVING_TIMEOUT), if is_left => bail!(UNWRITTEN),
        signal = termination.next() => bail!(Interrupted { signal, message: UNWRITTEN }),
    }
    Ok(())
}

/// The user has not seen the console, which is where a kernel or the init says why.
fn ended_early(instance: &Instance, exit: Exit, when: &str) -> anyhow::Error {
    let what = match exit {
        Exit::Failed(reason) => reason,
        Exit::PowerOff => format!("the guest powered off {when}"),
        Exit::Panic => format!("the guest's kernel panicked {when}"),
        Exit::Reboot | Exit::SilentReset => format!("the guest reset {when}"),
    };
    let console = instance
        .log()
        .filter(|_| !crate::detach::has_detached())
        .map(|log| log.contents())
        .unwrap_or_default();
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
