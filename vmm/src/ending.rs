//! The last moments of a guest of `ebb run` or `ebb firecracker`, and the exit status for them.

use std::process::ExitCode;

use ebb_api::{Ending, EndingKind};
use ebb_control::Instance;

use crate::signals::{Interrupted, Termination};

/// The exit status for a guest whose kernel has panicked.
pub const PANIC_STATUS: u8 = 3;
pub const ENDED_BY_SIGNAL: &str = "the guest was ended by a signal to ebb";

/// Waits for a guest that has ended or is ending, and for its devices. A signal cuts that short.
pub async fn wait(instance: &Instance, termination: &mut Termination) -> anyhow::Result<Ending> {
    const MESSAGE: &str =
        "the guest was ended before it had shut down, so its disks may lack its last writes";
    tokio::select! {
        ending = instance.finish() => Ok(ending),
        signal = termination.next() => Err(Interrupted { signal, message: MESSAGE }.into()),
    }
}

/// Logs how the guest has ended, and returns the exit status. `signal` is the one that has made ebb end it.
pub fn report(ending: &Ending, signal: Option<u8>, panic_status: u8) -> anyhow::Result<ExitCode> {
    let Ending { kind, message } = ending;
    let status = match kind {
        EndingKind::ShutDown => {
            tracing::info!("{message}");
            0
        }
        EndingKind::SilentReset => {
            tracing::warn!("{message}");
            0
        }
        EndingKind::Panicked => {
            tracing::error!("{message}");
            panic_status
        }
        EndingKind::Forced if signal.is_some() => {
            tracing::info!("{message}");
            0
        }
        // Even after a signal, this status must not be the one that a service manager takes for success.
        EndingKind::Forced | EndingKind::Failed => anyhow::bail!("{message}"),
    };
    Ok(signal.filter(|_| status == 0).map_or(status, |signal| 128 + signal).into())
}
