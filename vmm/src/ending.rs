//! The last moments of a guest of `ebb run` or `ebb firecracker`, and the exit status for them.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use ebb_api::{Ending, EndingKind};
use ebb_control::Instance;

use crate::signals::{Interrupted, Termination};

/// The exit status for a guest whose kernel has panicked.
pub const PANIC_STATUS: u8 = 3;
pub const ENDED_BY_SIGNAL: &str = "the guest was ended by a signal to ebb";

/// One act can send several signals within this time, as closing a terminal or `timeout` does.
const SAME_ACT: Duration = Duration::from_secs(1);

/// Waits for a guest that has ended or is ending, and for its devices. A further signal cuts that short. If writes
/// could be lost, only one from the keyboard does, since programs escalate by themselves, and the wait is bounded.
pub async fn wait(instance: &Instance, termination: &mut Termination) -> anyhow::Result<Ending> {
    let could_lose_writes = instance.vm.needs_shutdown();
    let started = Instant::now();
    let impatience = async {
        loop {
            let signal = termination.next().await;
            let is_from_keyboard = [libc::SIGINT, libc::SIGQUIT].contains(&signal.into());
            if started.elapsed() >= SAME_ACT && (is_from_keyboard || !could_lose_writes) {
                return signal;
            }
        }
    };
    let message = match could_lose_writes {
        true => {
            "the guest was ended before it had shut down, so its disks may lack its last writes"
        }
        false => ENDED_BY_SIGNAL,
    };
    tokio::select! {
        ending = instance.finish() => Ok(ending),
        signal = impatience => Err(Interrupted { signal, message }.into()),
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
