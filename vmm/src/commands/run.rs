//! `ebb run`: one guest, from its start to its exit status.

use std::process::ExitCode;
use std::sync::Arc;

use ebb_units::Size;

use crate::cli::RunArgs;
use crate::config::Config;
use crate::control::{self, Guest};
use crate::machine::{Exit, Machine};
use crate::signals::Termination;

const PANIC_STATUS: u8 = 3;

pub async fn run(mut args: RunArgs) -> anyhow::Result<ExitCode> {
    let metrics_addr = args.metrics_addr.take();
    let config = Config::new(args)?;
    let mut termination = Termination::new()?;
    let metrics = metrics_addr.as_deref().map(control::bind_metrics).transpose()?;

    let machine = Machine::new(&config, Box::new(std::io::stdout()))?;
    let (memory, cpus) = (Size(config.memory.size), config.cpus);
    tracing::info!(
        "starting {} with {memory} and {cpus} vCPU{}",
        config.name,
        if cpus == 1 { "" } else { "s" }
    );
    let guest = Arc::new(Guest { config, machine });
    if let Some(listener) = metrics {
        control::serve_metrics(listener, Arc::clone(&guest))?;
    }
    guest.machine.console.forward_input(std::io::stdin())?;
    guest.machine.resume();

    let outcome = tokio::select! {
        exit = guest.machine.exited() => Ok(exit),
        status = termination.received() => Err(status),
    };
    guest.machine.pause();
    guest.machine.console.flush();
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
