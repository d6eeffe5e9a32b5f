//! `ebb run`: one guest, from its start to its exit status.

use std::process::ExitCode;
use std::sync::Arc;

use ebb_control::{Instance, LaunchOptions, NotStarted, Vm};
use ebb_machine::{Boot, Exit};

use crate::cli::RunArgs;
use crate::signals::Termination;
use crate::terminal::{self, RawMode};

const PANIC_STATUS: u8 = 3;

pub async fn run(args: &RunArgs) -> anyhow::Result<ExitCode> {
    // This can block on a pipe, so it runs before the signal handlers are installed, while Ctrl-C
    // still works.
    let vm = match &args.restore {
        Some(folder) => NotStarted::from_snapshot(folder, args.overrides()?)?,
        None => NotStarted::new(args.config()?)?,
    };
    let termination = Termination::new()?;
    let options = LaunchOptions {
        api_socket: args.api_sock.clone(),
        metrics_address: args.metrics_addr.clone(),
        cgroup_parent: args.cgroup.clone(),
        is_confined: !args.no_confinement,
        die: terminal::restore_and_die,
    };
    let instance = vm.boot(options, Box::new(std::io::stdout())).await?;
    let raw_mode = instance.start(attach_console)?;
    supervise(&instance, raw_mode, termination, ExitCode::from(PANIC_STATUS)).await
}

/// Waits for the guest to end or for a signal, and returns the exit status.
pub async fn supervise(
    instance: &Instance,
    raw_mode: Option<RawMode>,
    mut termination: Termination,
    panic_status: ExitCode,
) -> anyhow::Result<ExitCode> {
    let outcome = tokio::select! {
        exit = instance.vm.machine.exited() => Ok(exit),
        status = termination.received() => Err(status),
    };
    // This also gives the reply to a stop request time to be sent. A second signal cuts it short.
    tokio::select! {
        () = instance.shut_down() => {}
        _ = termination.received() => {}
    }
    drop(raw_mode);
    match outcome {
        Ok(exit) => report(exit, panic_status),
        Err(status) => {
            tracing::info!("the guest was ended by a signal to ebb");
            Ok(status)
        }
    }
}

/// Logs how the guest ended, and returns the exit status for that.
fn report(exit: Exit, panic_status: ExitCode) -> anyhow::Result<ExitCode> {
    match exit {
        Exit::PowerOff => tracing::info!("the guest powered off"),
        Exit::Reboot => tracing::info!("the guest reset the machine, which ends it"),
        Exit::SilentReset => tracing::warn!(
            "the guest reset before any console output, so it may have panicked; add console=ttyS0 to its \
             command line to find out"
        ),
        Exit::Panic => {
            tracing::error!("the guest crashed with a panic; its console says why");
            return Ok(panic_status);
        }
        Exit::Failed(reason) => anyhow::bail!(reason),
    }
    Ok(ExitCode::SUCCESS)
}

pub fn attach_console(vm: &Arc<Vm>) -> std::io::Result<Option<RawMode>> {
    // The built-in guest has no use for Ctrl-C, so that stays a signal.
    let is_interactive = matches!(vm.config.machine.boot, Boot::Kernel { .. });
    let raw_mode = if is_interactive { RawMode::enter()? } else { None };
    if raw_mode.is_some() {
        tracing::info!("{}", terminal::HOW_TO_QUIT);
    }
    let (console, vm) = (Arc::clone(vm.machine.console()), Arc::clone(vm));
    let quit = move || vm.machine.end(Exit::Failed("the guest was ended from its console".into()));
    terminal::forward_input(console, raw_mode.is_some(), quit)?;
    Ok(raw_mode)
}
