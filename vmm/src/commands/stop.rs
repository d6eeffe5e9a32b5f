//! `ebb stop`.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ebb_api::{Client, ClientError, Ending, EndingKind};
use ebb_control::{PRESS_PERIOD, fall_back_to_ctrl_alt_del};
use indicatif::{ProgressBar, ProgressFinish};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::progress::POLL_PERIOD;
use crate::display::printable;
use crate::ending::PANIC_STATUS;

/// How long to wait for the VMM to exit after a forced stop or `SIGKILL`.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// The VMM's process.
///
/// A VMM may exit before it replies, or reply slowly while its guest flushes its disks. So a stop
/// is judged by whether the process exits, and not by the replies.
struct VmmProcess<'a> {
    client: &'a Client,
    /// `None` if the process cannot be found, as when it is in another PID namespace. Only its
    /// socket then shows whether it has exited.
    pidfd: Option<OwnedFd>,
}

impl<'a> VmmProcess<'a> {
    fn find(client: &'a Client) -> Result<Self, ClientError> {
        let pid = match client.pid() {
            Err(ClientError::Busy(_)) => None,
            pid => pid?,
        };
        let pidfd =
            pid.and_then(Pid::from_raw).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        Ok(Self { client, pidfd })
    }

    fn has_exited(&self) -> bool {
        match &self.pidfd {
            Some(pidfd) => {
                poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
            }
            None => matches!(self.client.pid(), Err(ClientError::NotRunning(_))),
        }
    }

    /// Waits for up to `limit`, with `message` beside a spinner. Returns whether the VMM has
    /// exited.
    async fn exits_within(&self, limit: Duration, message: &str) -> bool {
        let started = Instant::now();
        let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        while !self.has_exited() && started.elapsed() < limit {
            let left = limit.saturating_sub(started.elapsed()).as_secs();
            spinner.set_message(format!("{message}, {left} s left"));
            spinner.tick();
            tokio::time::sleep(POLL_PERIOD).await;
        }
        self.has_exited()
    }

    /// Repeats a stop request for up to `limit`. Returns whether the VMM has exited.
    async fn stop(&self, force: bool, limit: Duration) -> Result<bool, ClientError> {
        let client = self.client;
        let message = if force { "forcing it" } else { "waiting for the guest to shut down" };
        let repeat_until_refused = async {
            loop {
                if let Err(error @ ClientError::Refused(..)) = client.stop(force).await {
                    return error;
                }
                tokio::time::sleep(PRESS_PERIOD).await;
            }
        };
        let written = || async { client.status().await.ok()?.disk_written_bytes };
        // An error is ignored, because the VMM may be exiting, and the keys are pressed again.
        let press = || async { drop(client.send_ctrl_alt_del().await) };
        tokio::select! {
            has_exited = self.exits_within(limit, message) => Ok(has_exited),
            error = repeat_until_refused => Err(error),
            () = fall_back_to_ctrl_alt_del(limit, written, press), if !force => Ok(false),
        }
    }

    /// Waits while the guest is flushing its disks after a forced stop, and for a further
    /// [`EXIT_TIMEOUT`] after that. Returns whether the VMM has exited.
    async fn exits_after_flush(&self) -> bool {
        loop {
            let status = self.client.status().await;
            if matches!(status, Err(ClientError::Silent(_))) {
                return false;
            }
            if self.exits_within(EXIT_TIMEOUT, "writing out its disks").await {
                return true;
            }
            if !status.is_ok_and(|status| status.flushing) {
                return false;
            }
        }
    }

    async fn kill(&self) -> anyhow::Result<()> {
        let name = self.client.name();
        let pidfd = self.pidfd.as_ref().with_context(|| {
            format!(
                "{name} does not answer, and its process cannot be found from here; `ss -xlp` shows which one to kill"
            )
        })?;
        pidfd_send_signal(pidfd, Signal::KILL)
            .with_context(|| format!("{name} does not answer, and cannot be killed"))?;
        ensure!(
            self.exits_within(EXIT_TIMEOUT, "killing it").await,
            "{name} was killed, but is stuck in the kernel; check its disks"
        );
        Ok(())
    }
}

/// Asks the guest to shut down, then forces it off, and as a last resort kills its VMM.
pub async fn run(client: &Client, timeout: Duration) -> anyhow::Result<ExitCode> {
    let name = client.name();
    let vmm = VmmProcess::find(client)?;
    // The VMM says on this connection how the guest has ended. One that does not answer must still
    // be stopped, so a failure to connect is not an error.
    let watch = client.watch_ending().await.ok();

    let has_shut_down = !timeout.is_zero() && vmm.stop(false, timeout).await?;
    let has_exited =
        has_shut_down || vmm.stop(true, EXIT_TIMEOUT).await? || vmm.exits_after_flush().await;
    if !has_exited {
        vmm.kill().await?;
        tracing::warn!("{name} could not write out its disks, if it has any");
        writeln!(std::io::stdout(), "{name} did not answer, and was killed")?;
        return Ok(ExitCode::SUCCESS);
    }
    let ending = match watch {
        Some(watch) => watch.ending().await,
        None => None,
    };
    let outcome = match ending {
        Some(Ending { kind: EndingKind::ShutDown, .. }) => "has shut down",
        Some(Ending { kind: EndingKind::SilentReset, .. }) => "has reset, and may have panicked",
        Some(Ending { kind: EndingKind::Forced, .. }) => "was stopped by force",
        Some(Ending { kind, message }) => {
            let _ = writeln!(std::io::stderr(), "ebb: {name} has ended: {}", printable(&message));
            return Ok(if kind == EndingKind::Panicked { PANIC_STATUS } else { 1 }.into());
        }
        None if !has_shut_down => "was stopped by force",
        // A VMM that exits by itself removes its socket.
        None if client.has_stale_socket() => "was killed before it had shut down",
        None => "has ended, and its VMM has not said how",
    };
    writeln!(std::io::stdout(), "{name} {outcome}")?;
    Ok(ExitCode::SUCCESS)
}
