//! `ebb stop`.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ebb_api::{Client, ClientError, Ending, EndingKind, Name, RuntimeDir, Stop};
use ebb_control::record;
use ebb_control::{PRESS_PERIOD, fall_back_to_ctrl_alt_del};
use ebb_init::{DEFAULT_GRACE, Feature, Version};
use indicatif::{MultiProgress, ProgressBar, ProgressFinish};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::progress::POLL_PERIOD;
use crate::display::printable;
use crate::exit_status::{self, PANICKED};

/// How long a guest gets to shut down, unless the user has chosen a time.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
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
    spinners: &'a MultiProgress,
}

impl<'a> VmmProcess<'a> {
    fn find(client: &'a Client, spinners: &'a MultiProgress) -> Result<Self, ClientError> {
        let pid = match client.pid() {
            Err(ClientError::Busy(_)) => None,
            pid => pid?,
        };
        let pidfd =
            pid.and_then(Pid::from_raw).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        Ok(Self { client, pidfd, spinners })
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
        let spinner =
            self.spinners.add(ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
        while !self.has_exited() && started.elapsed() < limit {
            let left = limit.saturating_sub(started.elapsed()).as_secs();
            spinner.set_message(format!("{}: {message}, {left} s left", self.client.name()));
            spinner.tick();
            tokio::time::sleep(POLL_PERIOD).await;
        }
        self.has_exited()
    }

    /// Repeats a stop request for up to `limit`. Returns whether the VMM has exited.
    async fn stop(&self, request: Stop, limit: Duration) -> Result<bool, ClientError> {
        let client = self.client;
        let force = request.force;
        let message = if force { "forcing it" } else { "waiting for the guest to shut down" };
        let repeat_until_refused = async {
            loop {
                if let Err(error @ ClientError::Refused(..)) = client.stop(request).await {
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

/// Stops the guests, all at once. Returns the highest of their exit statuses.
pub async fn run(clients: Vec<anyhow::Result<Client>>, timeout: Option<Duration>) -> u8 {
    let spinners = MultiProgress::new();
    let mut stops = tokio::task::JoinSet::new();
    for client in clients {
        let spinners = spinners.clone();
        stops.spawn(async move {
            let outcome = async { stop(&client?, timeout, &spinners).await }.await;
            outcome.unwrap_or_else(|error| spinners.suspend(|| exit_status::report(&error, false)))
        });
    }
    stops.join_all().await.into_iter().max().unwrap_or(0)
}

/// The request for an orderly shutdown, and how long to wait for it. ebb's init is given the user's
/// time for its job, and the guest is forced off only a little after that.
async fn orderly_request(client: &Client, timeout: Option<Duration>) -> (Stop, Duration) {
    let Some(timeout) = timeout else { return (Stop::default(), DEFAULT_TIMEOUT) };
    let version = client.status().await.ok().and_then(|status| status.init_version);
    match version
        .and_then(|number| Version::from_number(number).ok())
        .map(|version| version.require(&[Feature::StopGrace]))
    {
        Some(Ok(())) => {
            let grace_ms = Some(timeout.as_millis().try_into().unwrap_or(u64::MAX));
            return (Stop { grace_ms, ..Stop::default() }, timeout.saturating_add(EXIT_TIMEOUT));
        }
        Some(Err(message)) if timeout > DEFAULT_GRACE => tracing::warn!("{message}"),
        _ => {}
    }
    (Stop::default(), timeout)
}

/// Whether `ebb ls --all` shows a guest of this name as ended.
fn has_record(name: &Name) -> anyhow::Result<bool> {
    let records = record::ended(&RuntimeDir::open()?)?;
    Ok(records.iter().any(|(ended, record)| ended == name && !record.is_temporary))
}

/// Asks the guest to shut down, then forces it off, and as a last resort kills its VMM.
async fn stop(
    client: &Client,
    timeout: Option<Duration>,
    spinners: &MultiProgress,
) -> anyhow::Result<u8> {
    let name = client.name();
    let say = |outcome| spinners.suspend(|| writeln!(std::io::stdout(), "{name} {outcome}"));
    let vmm = match VmmProcess::find(client, spinners) {
        Err(ClientError::NotRunning(_)) if has_record(name)? => {
            say("has already ended")?;
            return Ok(0);
        }
        vmm => vmm?,
    };
    // The VMM says on this connection how the guest has ended. One that does not answer must still
    // be stopped, so a failure to connect is not an error.
    let watch = client.watch_ending().await.ok();

    let has_shut_down = timeout != Some(Duration::ZERO) && {
        let (request, limit) = orderly_request(client, timeout).await;
        vmm.stop(request, limit).await?
    };
    let force = Stop { force: true, ..Stop::default() };
    let has_exited =
        has_shut_down || vmm.stop(force, EXIT_TIMEOUT).await? || vmm.exits_after_flush().await;
    if !has_exited {
        vmm.kill().await?;
        tracing::warn!("{name} could not write out its disks, if it has any");
        say("did not answer, and was killed")?;
        return Ok(0);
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
            return Ok(if kind == EndingKind::Panicked { PANICKED } else { 1 });
        }
        None if !has_shut_down => "was stopped by force",
        // A VMM that exits by itself removes its socket.
        None if client.has_stale_socket() => "was killed before it had shut down",
        None => "has ended, and its VMM has not said how",
    };
    say(outcome)?;
    Ok(0)
}
