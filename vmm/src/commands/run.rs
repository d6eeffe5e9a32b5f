//! `ebb run`: one guest, from its start to its exit status.

use std::process::ExitCode;
use std::sync::Arc;

use ebb_api::RuntimeDir;
use ebb_memory::Backing;
use ebb_units::Size;

use crate::cli::RunArgs;
use crate::config::{Boot, Config};
use crate::confine;
use crate::control::socket::Claim;
use crate::control::{self, Guest};
use crate::machine::{self, BootFiles, Exit, Machine};
use crate::signals::Termination;
use crate::terminal::{self, RawMode};

const PANIC_STATUS: u8 = 3;

pub async fn run(args: &RunArgs) -> anyhow::Result<ExitCode> {
    let config = Config::new(args)?;
    // A pipe can keep this waiting, so it comes while signals still end the process.
    let files = BootFiles::open(&config.boot)?;
    let mut termination = Termination::new()?;
    // A write past `ulimit -f` is then an I/O error in the guest, rather than the end of it.
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
    let runtime = RuntimeDir::open()?;
    let claim = Claim::new(&runtime, &config.name, args.api_sock.as_deref())?;
    let metrics = args.metrics_addr.as_deref().map(control::metrics::bind).transpose()?;

    // A page stays charged to the cgroup in which it was first touched.
    let enter = |parent| ebb_cgroup::Own::enter(parent, &config.name.to_string());
    let cgroup = args.cgroup.as_deref().map(enter).transpose()?;
    if !args.no_confinement {
        confine::restrict_files(&config, &runtime, cgroup.as_ref())?;
    }
    start_blocking_thread().await.map_err(explain_task_limit)?;
    let machine =
        Machine::new(&config, files, Box::new(std::io::stdout())).map_err(explain_task_limit)?;
    let (memory, cpus) = (Size(config.memory.size), config.cpus);
    tracing::info!(
        "starting {} with {memory} and {cpus} vCPU{}",
        config.name,
        if cpus == 1 { "" } else { "s" }
    );
    let guest = Guest::new(config, machine);
    control::serve_api(claim.listener()?, Arc::clone(&guest))?;
    if let Some(listener) = metrics {
        control::metrics::serve(listener, Arc::clone(&guest))?;
    }
    let raw_mode = attach_console(&guest).map_err(explain_task_limit)?;
    if guest.config.memory.backing == Backing::Hugetlb {
        machine::retry_bus_errors(&guest.machine.ram, terminal::restore_and_die)?;
    }
    if !args.no_confinement {
        confine::restrict_system_calls()?;
    }
    guest.machine.resume();

    let outcome = tokio::select! {
        exit = guest.machine.exited() => Ok(exit),
        status = termination.received() => Err(status),
    };
    // This lets the reply to a stop request out, and the disks finish what they have. A device that
    // is stuck on the host must not keep a second signal from ending the process.
    tokio::select! {
        () = Arc::clone(&guest).transition(Machine::shut_down) => {}
        _ = termination.received() => {}
    }
    drop(raw_mode);
    guest.change(|settings| settings.protection.end());
    match outcome {
        Ok(exit) => report(exit),
        Err(status) => {
            tracing::info!("the guest was ended by a signal to ebb");
            Ok(status)
        }
    }
}

/// Logs how the guest ended, and returns the exit status for that.
fn report(exit: Exit) -> anyhow::Result<ExitCode> {
    match exit {
        Exit::PowerOff => tracing::info!("the guest powered off"),
        Exit::Reboot => tracing::info!("the guest reset the machine, which ends it"),
        Exit::SilentReset => tracing::warn!(
            "the guest reset before any console output, so it may have panicked; add console=ttyS0 to its \
             command line to find out"
        ),
        Exit::Panic => {
            tracing::error!("the guest crashed with a panic; its console says why");
            return Ok(ExitCode::from(PANIC_STATUS));
        }
        Exit::Failed(reason) => anyhow::bail!(reason),
    }
    Ok(ExitCode::SUCCESS)
}

/// tokio panics if it needs a blocking thread, has none, and cannot start one. So one is started now, and kept.
async fn start_blocking_thread() -> anyhow::Result<()> {
    let probe = std::thread::Builder::new().spawn(rustix::thread::gettid)?;
    let task = format!("/proc/self/task/{}", probe.join().expect("gettid does not panic"));
    // A thread counts against the limit until the kernel has released it, a moment after the join.
    let started = std::time::Instant::now();
    while std::path::Path::new(&task).exists() && started.elapsed().as_secs() < 1 {
        std::thread::yield_now();
    }
    Ok(tokio::task::spawn_blocking(|| ()).await?)
}

/// While a guest is set up, `EAGAIN` means that a thread could not be started.
fn explain_task_limit(error: anyhow::Error) -> anyhow::Error {
    match error.root_cause().downcast_ref::<std::io::Error>() {
        Some(cause) if cause.kind() == std::io::ErrorKind::WouldBlock => {
            anyhow::anyhow!("cannot start a thread: {cause}; {}", machine::TASK_LIMIT_REMEDY)
        }
        _ => error,
    }
}

fn attach_console(guest: &Arc<Guest>) -> anyhow::Result<Option<RawMode>> {
    // The built-in guest has no use for Ctrl-C, so that stays a signal.
    let is_interactive = matches!(guest.config.boot, Boot::Kernel { .. });
    let raw_mode = if is_interactive { RawMode::enter()? } else { None };
    if raw_mode.is_some() {
        tracing::info!("{}", terminal::HOW_TO_QUIT);
    }
    let (console, guest) = (Arc::clone(&guest.machine.console), Arc::clone(guest));
    let quit =
        move || guest.machine.end(Exit::Failed("the guest was ended from its console".into()));
    terminal::forward_input(console, raw_mode.is_some(), quit)?;
    Ok(raw_mode)
}
