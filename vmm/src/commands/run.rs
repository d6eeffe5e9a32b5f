//! `ebb run`: one guest, from its start to its exit status.

use std::process::ExitCode;
use std::sync::Arc;

use ebb_api::RuntimeDir;
use ebb_units::Size;

use crate::cli::RunArgs;
use crate::config::{Boot, Config};
use crate::confine;
use crate::control::socket::Claim;
use crate::control::{self, Guest};
use crate::machine::{Exit, Machine};
use crate::signals::Termination;
use crate::terminal::{self, RawMode};

const PANIC_STATUS: u8 = 3;

pub async fn run(args: &RunArgs) -> anyhow::Result<ExitCode> {
    let config = Config::new(args)?;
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
    let machine = Machine::new(&config, Box::new(std::io::stdout()))?;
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
    let raw_mode = attach_console(&guest)?;
    // tokio panics if it has no blocking thread and cannot start one, as under a limit on tasks.
    guest.blocking(|_| ()).await;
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
        Err(status) => Ok(status),
        Ok(Exit::PowerOff | Exit::Reset) => Ok(ExitCode::SUCCESS),
        Ok(Exit::Panic) => {
            tracing::error!("the guest signalled a panic; its console says why");
            Ok(ExitCode::from(PANIC_STATUS))
        }
        Ok(Exit::Failed(reason)) => Err(anyhow::Error::msg(reason)),
    }
}

fn attach_console(guest: &Arc<Guest>) -> std::io::Result<Option<RawMode>> {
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
