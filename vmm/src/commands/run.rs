//! `ebb run`: one guest, from its start to its exit status.

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::ensure;
use ebb_control::{Config, ConfigBuilder, ConsoleOutput, Instance, LaunchOptions, NotStarted, Vm};
use ebb_image::{Kernel, Unwatched, is_kernel_package};
use ebb_machine::{Boot, Exit};

use crate::cli::{RunArgs, UsageError};
use crate::detach::Parent;
use crate::ending::{self, ENDED_BY_SIGNAL, PANIC_STATUS};
use crate::job::{self, Job};
use crate::signals::Termination;
use crate::terminal::{self, Newlines, RawMode};

/// `parent` is the process that waits for a guest with `--detach`.
pub async fn run(args: &RunArgs, parent: Option<Parent>) -> anyhow::Result<ExitCode> {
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
            None => open_boot_files(args.config()?)?,
        };
        let arguments = args.command.arguments();
        let context = args.command.context();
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
    if let Some(job) = job {
        return job::supervise(&instance, job, &args.network, parent, &mut termination).await;
    }
    parent.map(|parent| parent.release(&instance)).transpose()?;
    supervise(&instance, raw_mode, termination, PANIC_STATUS).await
}

/// Of a Debian package, only the kernel is used. Its modules are for the guest's own initrd or disk to bring.
fn open_boot_files(mut config: ConfigBuilder) -> anyhow::Result<NotStarted> {
    let package = config.kernel.as_deref().filter(|path| is_kernel_package(path));
    let kernel = package.map(|path| Kernel::find(Some(path), None, &Unwatched)).transpose()?;
    config.kernel = kernel.as_ref().map(Kernel::path).or(config.kernel);
    NotStarted::new(config.build()?)
}

/// Refuses flags that the guest would have no use for.
fn check_init_flags(args: &RunArgs, config: &Config) -> anyhow::Result<()> {
    let network = &args.network;
    let command = &args.command;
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

/// Waits for the guest to end or for a signal, and returns the exit status.
pub async fn supervise(
    instance: &Instance,
    raw_mode: Option<RawMode>,
    mut termination: Termination,
    panic_status: u8,
) -> anyhow::Result<ExitCode> {
    let signal = tokio::select! {
        _ = instance.vm.machine.exited() => None,
        signal = termination.next() => Some(signal),
    };
    if signal.is_some() {
        end(&instance.vm, ENDED_BY_SIGNAL);
    }
    let ending = ending::wait(instance, &mut termination).await?;
    drop(raw_mode);
    ending::report(&ending, signal, panic_status)
}

fn end(vm: &Arc<Vm>, reason: &'static str) {
    if vm.needs_shutdown() {
        tracing::info!("shutting the guest down, so that its disks lose nothing");
    }
    vm.end(reason);
}

pub fn attach_console(vm: &Arc<Vm>) -> std::io::Result<Option<RawMode>> {
    // The built-in guest has no use for Ctrl-C, so that stays a signal.
    let is_interactive = matches!(vm.config.machine.boot, Boot::Kernel { .. });
    let raw_mode = if is_interactive { RawMode::enter(Newlines::Translated)? } else { None };
    if raw_mode.is_some() {
        tracing::info!("{}", terminal::HOW_TO_QUIT);
    }
    let console = Arc::clone(vm.machine.console());
    let vm = Arc::clone(vm);
    let runtime = tokio::runtime::Handle::current();
    let has_quit = AtomicBool::new(false);
    let quit = move || {
        const REASON: &str = "the guest was ended from its console";
        let _entered = runtime.enter();
        match has_quit.swap(true, Relaxed) {
            false => end(&vm, REASON),
            true => vm.machine.end(Exit::Failed(REASON.into())),
        }
    };
    terminal::forward_input(console, raw_mode.is_some(), quit)?;
    Ok(raw_mode)
}
