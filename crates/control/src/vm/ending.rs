//! Reporting how a guest has ended, to `ebb run` and to the clients of `POST /ebb/v1/ending`.

use std::time::Duration;

use ebb_api::{Ending, EndingKind};
use ebb_machine::Exit;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::watch;
use tokio::time::timeout;

use super::Vm;

/// The limit on clients that wait for the ending, since each holds a descriptor.
const MAX_WATCHERS: usize = 256;
/// How long the VMM waits for the ending to be written to those clients before it exits.
const ANNOUNCE_TIMEOUT: Duration = Duration::from_secs(1);

/// A client's subscription to the ending. It is empty if there were [`MAX_WATCHERS`] already.
pub(crate) struct Watcher(Option<watch::Receiver<Option<Ending>>>);

impl Watcher {
    /// Writes the ending as JSON once there is one, unless the client hangs up first.
    pub async fn notify(self, mut client: impl AsyncRead + AsyncWrite + Unpin) {
        let Some(mut announced) = self.0 else { return };
        let json = tokio::select! {
            Ok(ending) = announced.wait_for(Option::is_some) => serde_json::to_vec(&*ending),
            _ = client.read_u8() => return,
        };
        let _ = client.write_all(&json.unwrap_or_default()).await;
    }
}

impl Vm {
    pub(crate) fn watch_ending(&self) -> Watcher {
        Watcher((self.ending.receiver_count() < MAX_WATCHERS).then(|| self.ending.subscribe()))
    }

    /// Works out how the guest has ended, and sends that to the watchers. Call this only after the
    /// devices have stopped, since a disk can still fail until then.
    pub(crate) async fn announce_ending(&self, exit: Exit) -> Ending {
        let ending = self.classify_exit(exit);
        self.ending.send_replace(Some(ending.clone()));
        let _ = timeout(ANNOUNCE_TIMEOUT, self.ending.closed()).await;
        ending
    }

    /// Turns the machine's exit into an ending for the user. A panic takes precedence over lost
    /// writes, and those over the exit itself.
    fn classify_exit(&self, exit: Exit) -> Ending {
        let ending = |kind, message: &str| Ending { kind, message: message.into() };
        let health = &self.machine.io.disk_health;
        // A disk that is still waiting for room has lost writes. So has one that gave an I/O error,
        // but that is reported only under ebb's init: a guest with its own init system has seen the
        // error, and has logs to report it in.
        let lost_writes = health.waiting().or(health.failure().filter(|_| self.config.has_init()));
        let force_reason = self.shutdown.force_reason();
        // Without `panic=` on its command line, Linux hangs after a panic until it is ended by
        // force, so a failed exit may hide a panic. That does not apply under ebb's init, where
        // `panic=` is set, and where the console also carries the output of a saved job, which
        // could look like a panic.
        let may_have_panicked = match exit {
            Exit::Failed(_) => !self.config.has_init(),
            _ => exit == Exit::Panic,
        };
        let panic_line = self.machine.console().panic_line().filter(|_| may_have_panicked);
        match (exit, panic_line, lost_writes) {
            (Exit::Panic, line, cause) | (_, line @ Some(_), cause) => {
                let line = line.map(|line| format!(": {line}")).unwrap_or_default();
                let cause = cause.map(|cause| format!("; also, {cause}")).unwrap_or_default();
                ending(
                    EndingKind::Panicked,
                    &format!("the guest crashed with a panic{line}{cause}"),
                )
            }
            (_, _, Some(cause)) => ending(
                EndingKind::Failed,
                &format!("the guest's last writes are lost, because {cause}"),
            ),
            (Exit::Failed(reason), ..) if Some(&*reason) != force_reason => {
                ending(EndingKind::Failed, &reason)
            }
            (Exit::Failed(reason), ..) => ending(EndingKind::Forced, &reason),
            _ if let Some(reason) = force_reason => ending(EndingKind::Forced, reason),
            (Exit::PowerOff, ..) => ending(EndingKind::ShutDown, "the guest powered off"),
            (Exit::Reboot, ..) => {
                ending(EndingKind::ShutDown, "the guest reset the machine, which ends it")
            }
            (Exit::SilentReset, ..) => ending(
                EndingKind::SilentReset,
                "the guest reset before any console output, so it may have panicked; add console=ttyS0 to its \
                 command line to find out",
            ),
        }
    }
}
