//! `ebb run`: one guest, from its start to its exit status.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::ensure;
use ebb_control::{Config, ConsoleOutput, Instance, LaunchOptions, NotStarted, Vm};
use ebb_machine::{Boot, Exit};

use crate::cli::{RunArgs, UsageError};
use crate::detach::Parent;
use crate::job::{self, Job};
use crate::signals::Termination;
use crate::terminal::{self, Newlines, RawMode};

const PANIC_STATUS: u8 = 3;

/// `parent` is the process that waits for a guest with `--detach`.
pub async fn run(args: &RunArgs, mut parent: Option<Parent>) -> anyhow::Result<ExitCode> {
    let (vm, job, mut termination, _image) = if let Some(source) = &args.image.image {
        let mut termination = Termination::new()?;
        let (vm, job, image) =
            job::image::prepare(args, source, args.config()?, &mut termination).await?;
        (vm, Some(job), termination, Some(image))
    } else {
        // This can block on a pipe, so it runs before the signal handlers are installed, while Ctrl-C
        // still works.
        let vm = match &args.restore {
            Some(folder) => NotStarted::from_snapshot(folder, args.overrides()?)?,
            None => NotStarted::new(args.config()?.build()?)?,
        };
        let (arguments, context) = (args.command.arguments(), args.command.context());
        let job = vm.config().has_init.then_some(Job {
            defaults: None,
            arguments,
            context,
            awaits_input: false,
        });
        (vm, job, Termination::new()?, None)
    };
    check_init_flags(args, vm.config())?;
    let options = LaunchOptions {
        api_socket: args.api_sock.clone(),
        metrics_address: args.metrics_addr.clone(),
        cgroup_parent: args.cgroup.clone(),
        is_confined: !args.no_confinement,
        die: terminal::restore_and_die,
    };
    let has_console = !args.detach && job.as_ref().is_none_or(|job| job.arguments.is_empty());
    let instance = vm
        .boot(options, if has_console { ConsoleOutput::Stdout } else { ConsoleOutput::Log })
        .await?;
    // The init does not read the console.
    let takes_keys = has_console && job.is_none();
    let raw_mode = instance.start(|vm| if takes_keys { attach_console(vm) } else { Ok(None) })?;
    if let Some(job) = job
        && let Some(outcome) =
            job::supervise(&instance, job, &args.network, &mut parent, &mut termination)
                .await
                .transpose()
    {
        shut_down(&instance, &mut termination).await;
        return outcome;
    }
    parent.map(|parent| parent.release(&instance)).transpose()?;
    supervise(&instance, raw_mode, termination, ExitCode::from(PANIC_STATUS)).await
}

/// Refuses flags that the guest would have no use for.
fn check_init_flags(args: &RunArgs, config: &Config) -> anyhow::Result<()> {
    let (network, command) = (&args.network, &args.command);
    let needs_init = !command.command.is_empty()
        || command.has_context()
        || !network.ip.is_empty()
        || !network.dns.is_empty();
    let refusal = |text: &str| UsageError(text.into());
    ensure!(
        config.has_init || !needs_init,
        refusal(
            "a command, --env, --user, --workdir, --ip and --dns are for a guest of --image, or a clone of one"
        )
    );
    ensure!(
        network.ip.len() <= config.machine.interfaces.len(),
        refusal("each --ip needs a --net")
    );
    ensure!(
        args.restore.is_none() || !command.has_context() || !command.command.is_empty(),
        refusal(
            "a clone keeps its environment; give --env, --user and --workdir with a command, or to `ebb exec`"
        )
    );
    Ok(())
}

/// This also gives the reply to a stop request time to be sent. A signal cuts it short.
async fn shut_down(instance: &Instance, termination: &mut Termination) {
    tokio::select! {
        () = instance.shut_down() => {}
        _ = termination.received() => {}
    }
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
    shut_down(instance, &mut termination).await;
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
    let raw_mode = if is_interactive { RawMode::enter(Newlines::Translated)? } else { None };
    if raw_mode.is_some() {
        tracing::info!("{}", terminal::HOW_TO_QUIT);
    }
    let (console, vm) = (Arc::clone(vm.machine.console()), Arc::clone(vm));
    let quit = move || vm.machine.end(Exit::Failed("the guest was ended from its console".into()));
    terminal::forward_input(console, raw_mode.is_some(), quit)?;
    Ok(raw_mode)
}
