//! `ebb run`: one guest, from its start to its exit status.

use std::process::ExitCode;
use std::sync::Arc;

use anyhow::ensure;
use ebb_control::guest_log::OutputStream;
use ebb_control::{Config, ConfigBuilder, ConsoleOutput, Instance, LaunchOptions, NotStarted};
use ebb_image::{Kernel, LoadedKernel, NoProgress, Progress, is_kernel_package};
use ebb_jobs::{ImageSpec, Images, Job, Network, PreparedVm};

use crate::cli::{RunArgs, UsageError};
use crate::detach::{self, Parent};
use crate::ending::Conclusion;
use crate::exit_status::{self, PANICKED};
use crate::foreground::{attach_console, supervise};
use crate::image_progress::with_progress;
use crate::job::{self, Streams};
use crate::signals::Termination;
use crate::terminal;

/// A guest whose files are open, and which has not been booted yet.
struct Prepared {
    vm: NotStarted,
    /// The work for the guest's init, or `None` if the guest does not run ebb's init.
    job: Option<Job>,
    termination: Termination,
    /// Holding the images keeps `ebb image prune` from removing them.
    images: Option<Images>,
}

/// Runs the guest until it ends. With `--detach`, `parent` is the process that waits for the guest
/// to be ready.
pub async fn run(args: &RunArgs, parent: Option<Parent>) -> anyhow::Result<ExitCode> {
    let Prepared { vm, job, termination, images: _images } = match args.image_spec()? {
        Some(spec) => prepare_image(args, spec).await?,
        None => prepare_kernel_or_clone(args)?,
    };
    check_init_flags(args, vm.config())?;
    let options = LaunchOptions {
        api_socket: args.api_sock.clone(),
        metrics_address: args.metrics_addr.clone(),
        cgroup_parent: args.cgroup.clone(),
        leaves_no_record: args.rm,
        is_confined: !args.no_confinement,
        on_fatal_signal: terminal::restore_and_die,
    };
    let has_command = job.as_ref().is_some_and(|job| job.command.is_some());
    let console = match (has_command, args.detach) {
        (true, _) => ConsoleOutput::Log(OutputStream::Remarks),
        (false, true) => ConsoleOutput::Log(OutputStream::Output),
        (false, false) => ConsoleOutput::Stdout,
    };
    let instance = vm.boot(options, console).await?;
    let outcome = run_to_end(args, &instance, job, parent, termination).await;
    let Conclusion { status, reason } = outcome.unwrap_or_else(|error| Conclusion {
        status: exit_status::report(&error, args.is_job()),
        reason: format!("{error:#}"),
    });
    instance.conclude(status, &reason, detach::has_detached());
    Ok(status.into())
}

async fn run_to_end(
    args: &RunArgs,
    instance: &Instance,
    job: Option<Job>,
    parent: Option<Parent>,
    mut termination: Termination,
) -> anyhow::Result<Conclusion> {
    // ebb's init does not read the console, so only other guests get keyboard input.
    let takes_keys = !args.detach && job.is_none();
    let raw_mode = instance.start(|vm| if takes_keys { attach_console(vm) } else { Ok(None) })?;
    if let Some(job) = job {
        let network =
            instance.resolver.clone().map_or_else(|| args.network.on_taps(), Network::user);
        let mut job = Job { network, waits_for_disk_space: args.detach, ..job };
        let streams =
            job.command.as_mut().map(|run| match instance.log().filter(|_| args.detach) {
                Some(log) => Streams::logged(run, &args.command, Arc::clone(log)),
                None => Streams::standard(run, &args.command, true),
            });
        return job::run(instance, job, streams, parent, args.timeout, &mut termination).await;
    }
    if let Some(parent) = parent {
        parent.release(instance)?;
    }
    supervise(instance, raw_mode, termination, args.timeout, PANICKED).await
}

async fn prepare_image(args: &RunArgs, spec: ImageSpec) -> anyhow::Result<Prepared> {
    // This can block on a pipe, so it comes before the signal handlers.
    let context = args.command.context()?;
    let mut termination = Termination::new()?;
    let config = args.config()?;
    let mut images = {
        let spec = spec.clone();
        with_progress(&mut termination, move |progress| spec.fetch(progress)).await?
    };

    let entrypoint = args.image.entrypoint.as_deref();
    let arguments = args.command.arguments();
    let mut job =
        Job::of_image(&images.root.settings, entrypoint, arguments, context, &args.image.volume)?;
    job.command.iter_mut().for_each(|run| run.is_below_init = args.image.init);
    ensure!(
        args.detach || job.command.is_some(),
        UsageError("the image names no command; add `-- COMMAND`, or --detach for a guest that waits for `ebb exec`".into())
    );
    let prepare = move |progress: &dyn Progress| {
        Ok((spec.prepare_vm(&mut images, config, progress)?, images))
    };
    let (PreparedVm { vm, template_error }, images) =
        with_progress(&mut termination, prepare).await?;
    job.template_error = template_error;
    Ok(Prepared { vm, job: Some(job), termination, images: Some(images) })
}

fn prepare_kernel_or_clone(args: &RunArgs) -> anyhow::Result<Prepared> {
    // Opening the files can block on a pipe. That happens before the signal handlers are installed,
    // so that Ctrl-C still ends the process.
    let vm = match &args.restore {
        Some(folder) => NotStarted::from_snapshot(folder, args.overrides()?)?,
        None => open_boot_files(args.config()?)?,
    };
    let context = args.command.context()?;
    let job = vm.config().has_init().then(|| Job::of_clone(args.command.arguments(), context));
    Ok(Prepared { vm, job, termination: Termination::new()?, images: None })
}

/// Opens the guest's files. If `--kernel` is a Debian package, only the kernel in it is used, and
/// the guest must have the modules in its own initrd or on its disk.
fn open_boot_files(mut config: ConfigBuilder) -> anyhow::Result<NotStarted> {
    let package = config.kernel.as_deref().filter(|path| is_kernel_package(path));
    let load = |path| Kernel::find(Some(path), None, &NoProgress)?.load(&NoProgress);
    let kernel = package.map(load).transpose()?;
    config.kernel = kernel.as_ref().map(LoadedKernel::path).or(config.kernel);
    NotStarted::new(config.build()?)
}

/// Refuses flags that the guest would have no use for.
fn check_init_flags(args: &RunArgs, config: &Config) -> anyhow::Result<()> {
    let network = &args.network;
    let command = &args.command;
    let needs_init = !command.command.is_empty() || command.has_context() || network.needs_init();
    let refusal = |text: &str| UsageError(text.into());
    ensure!(
        config.has_init() || !needs_init,
        refusal(
            "a command, --env, --user, --workdir, --network, --publish, --allow, --ip and --dns are for a guest of --image, or a clone of one"
        )
    );
    ensure!(network.ip.len() <= config.machine.taps().count(), refusal("each --ip needs a --net"));
    ensure!(
        args.restore.is_none() || !command.has_context() || !command.command.is_empty(),
        refusal(
            "a clone keeps its environment; give --env, --user and --workdir with a command, or to `ebb exec`"
        )
    );
    Ok(())
}
