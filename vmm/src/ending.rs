//! Waiting for a guest of `ebb run` or `ebb firecracker` to finish, and choosing the exit status.

use std::time::{Duration, Instant};

use ebb_api::{Ending, EndingKind};
use ebb_control::Instance;

use crate::exit_status::TIMED_OUT;
use crate::signals::{Interrupted, Termination};

/// The reason that is logged when a signal makes ebb end its guest.
pub const ENDED_BY_SIGNAL: &str = "the guest was ended by a signal to ebb";
/// The reason that is logged when `--timeout` makes ebb end its guest.
pub const ENDED_BY_TIMEOUT: &str = "the guest was stopped, because its --timeout had passed";

/// Further signals are ignored for this long, because one action can send several, as closing a
/// terminal or `timeout` does.
const SIGNAL_DEBOUNCE: Duration = Duration::from_secs(1);

/// The exit status of a VMM, and the reason for it.
pub struct Conclusion {
    pub status: u8,
    pub reason: String,
}

/// Returns after `timeout`, or never if there is none.
pub async fn expiry(timeout: Option<Duration>) {
    match timeout {
        Some(timeout) => tokio::time::sleep(timeout).await,
        None => std::future::pending().await,
    }
}

/// The conclusion for a guest that was stopped for its `--timeout`. It is `None` if the guest has
/// then failed, which matters more.
pub fn after_timeout(ending: &Ending) -> Option<Conclusion> {
    (!matches!(ending.kind, EndingKind::Panicked | EndingKind::Failed)).then(|| {
        tracing::warn!("{ENDED_BY_TIMEOUT}");
        Conclusion { status: TIMED_OUT, reason: ENDED_BY_TIMEOUT.into() }
    })
}

/// Waits until a guest that is ending has exited and its devices have stopped.
///
/// A further signal cuts the wait short. If that could lose disk writes, only `SIGINT` and
/// `SIGQUIT` count, which come from the keyboard: programs repeat their signals without a user's
/// decision, and the shutdown has a time limit anyway.
pub async fn wait(instance: &Instance, termination: &mut Termination) -> anyhow::Result<Ending> {
    let could_lose_writes = instance.vm.needs_shutdown();
    let started = Instant::now();
    let further_signal = async {
        loop {
            let signal = termination.next().await;
            let is_from_keyboard = [libc::SIGINT, libc::SIGQUIT].contains(&signal.into());
            if started.elapsed() >= SIGNAL_DEBOUNCE && (is_from_keyboard || !could_lose_writes) {
                return signal;
            }
        }
    };
    let message = if could_lose_writes {
        "the guest was ended before it had shut down, so its disks may lack its last writes"
    } else {
        ENDED_BY_SIGNAL
    };
    tokio::select! {
        ending = instance.finish() => Ok(ending),
        signal = further_signal => Err(Interrupted { signal, message }.into()),
    }
}

/// Logs how the guest has ended, and returns the exit status. `signal` is the signal that made ebb
/// end the guest, if any.
pub fn report(ending: &Ending, signal: Option<u8>, panic_status: u8) -> anyhow::Result<Conclusion> {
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
        // A failure is an error even after a signal, because a service manager takes 128 plus the
        // signal's number for a clean stop.
        EndingKind::Forced | EndingKind::Failed => anyhow::bail!("{message}"),
    };
    Ok(match signal {
        Some(signal) if status == 0 => {
            Conclusion { status: 128 + signal, reason: ENDED_BY_SIGNAL.into() }
        }
        _ => Conclusion { status, reason: message.clone() },
    })
}
