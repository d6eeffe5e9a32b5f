//! `ebb run`: one guest, from its start to its exit status.

use std::process::ExitCode;

use anyhow::ensure;
use ebb_control::{Config, ConfigBuilder, ConsoleOutput, LaunchOptions, NotStarted};
use ebb_image::{Image, Kernel, NoProgress, is_kernel_package};
use ebb_jobs::{ImageSpec, Job};

use crate::cli::{RunArgs, UsageError};
use crate::detach::Parent;
use crate::ending::PANIC_STATUS;
use crate::foreground::{attach_console, supervise};
use crate::image_progress::with_progress;
use crate::signals::Termination;
use crate::{job, terminal};

/// A guest whose files are open, and which has not been booted yet.
struct Prepared {
    vm: NotStarted,
    /// The work for the guest's init, or `None` if the guest does not run ebb's init.
    job: Option<Job>,
    termination: Termination,
    /// Holding the image keeps `ebb image prune` from removing it.
    image: Option<Image>,
}

/// Runs the guest until it ends. With `--detach`, `parent` is the process that waits for the guest
/// to be ready.
pub async fn run(args: &RunArgs, parent: Option<Parent>) -> anyhow::Result<ExitCode> {
    let Prepared { vm, job, mut termination, image: _image } = match args.image_spec() {
        Some(spec) => prepare_image(args, spec).await?,
        None => prepare_kernel_or_clone(args)?,
    };
    check_init_flags(args, vm.config())?;
    let options = LaunchOptions {
        api_socket: args.api_sock.clone(),
        metrics_address: args.metrics_addr.clone(),
        cgroup_parent: args.cgroup.clone(),
        is_confined: !args.no_confinement,
        on_fatal_signal: terminal::restore_and_die,
    };
    let has_console = !args.detach && job.as_ref().is_none_or(|job| job.command.is_none());
    let instance = vm
        .boot(options, if has_console { ConsoleOutput::Stdout } else { ConsoleOutput::Log })
        .await?;
    // ebb's init does not read the console, so only other guests get keyboard input.
    let takes_keys = has_console && job.is_none();
    let raw_mode = instance.start(|vm| if takes_keys { attach_console(vm) } else { Ok(None) })?;
    if let Some(job) = job {
        let job = Job { network: args.network.network(), waits_for_disk_space: args.detach, ..job };
        // An image's default command is often a shell, which would exit at the end of its input.
        let keeps_input_open = args.command.command.is_empty();
        return job::run(&instance, job, parent, keeps_input_open, &mut termination).await;
    }
    if let Some(parent) = parent {
        parent.release(&instance)?;
    }
    supervise(&instance, raw_mode, termination, PANIC_STATUS).await
}

async fn prepare_image(args: &RunArgs, spec: ImageSpec) -> anyhow::Result<Prepared> {
    let mut termination = Termination::new()?;
    let config = args.config()?;
    let kernel = {
        let spec = spec.clone();
        with_progress(&mut termination, move |progress| spec.find_kernel(progress)).await?
    };
    let image = {
        let spec = spec.clone();
        with_progress(&mut termination, move |progress| spec.fetch_image(progress)).await?
    };

    let entrypoint = args.image.entrypoint.as_deref();
    let command = &args.command;
    let job = Job::of_image(&image.settings, entrypoint, command.arguments(), command.context());
    ensure!(
        args.detach || job.command.is_some(),
        UsageError("the image names no command; add `-- COMMAND`, or --detach for a guest that waits for `ebb exec`".into())
    );
    let vm = spec.prepare_vm(kernel, &image, config)?;
    Ok(Prepared { vm, job: Some(job), termination, image: Some(image) })
}

fn prepare_kernel_or_clone(args: &RunArgs) -> anyhow::Result<Prepared> {
    // Opening the files can block on a pipe. That happens before the signal handlers are installed,
    // so that Ctrl-C still ends the process.
    let vm = match &args.restore {
        Some(folder) => NotStarted::from_snapshot(folder, args.overrides()?)?,
        None => open_boot_files(args.config()?)?,
    };
    let command = &args.command;
    let job = vm.config().has_init().then(|| Job::of_clone(command.arguments(), command.context()));
    Ok(Prepared { vm, job, termination: Termination::new()?, image: None })
}

/// Opens the guest's files. If `--kernel` is a Debian package, only the kernel in it is used, and
/// the guest must have the modules in its own initrd or on its disk.
fn open_boot_files(mut config: ConfigBuilder) -> anyhow::Result<NotStarted> {
    let package = config.kernel.as_deref().filter(|path| is_kernel_package(path));
    let kernel = package.map(|path| Kernel::find(Some(path), None, &NoProgress)).transpose()?;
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
        config.has_init() || !needs_init,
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
