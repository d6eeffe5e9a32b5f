//! `ebb stop`.

use std::io::Write;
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

pub async fn run(client: &Client, timeout: Duration) -> anyhow::Result<ExitCode> {
    let name = client.name();
    let pid = match client.pid() {
        Err(ClientError::Busy(_)) => None,
        pid => pid?,
    };
    // In another PID namespace there is no pidfd to poll, so only the socket shows whether the VMM
    // has exited.
    let process =
        pid.and_then(Pid::from_raw).and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
    let has_ended = || match &process {
        Some(process) => {
            poll(&mut [PollFd::new(process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
        }
        None => matches!(client.pid(), Err(ClientError::NotRunning(_))),
    };
    let ends_within = async |limit: Duration, message: &str| {
        let started = Instant::now();
        let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        while !has_ended() && started.elapsed() < limit {
            spinner.set_message(format!(
                "{message}, {} s left",
                limit.saturating_sub(started.elapsed()).as_secs()
            ));
            spinner.tick();
            tokio::time::sleep(POLL_PERIOD).await;
        }
        has_ended()
    };
    // The VMM may exit before it replies, or reply slowly while its guest flushes its disks. So
    // success is judged by whether the process exits.
    let ask = async |force: bool, limit: Duration, message| {
        let keep_asking = async {
            loop {
                if let Err(error @ ClientError::Refused(..)) = client.stop(force).await {
                    return error;
                }
                tokio::time::sleep(PRESS_PERIOD).await;
            }
        };
        let written = || async { client.status().await.ok()?.disk_written_bytes };
        // A VMM that was started before an upgrade may refuse this.
        let press = || async { drop(client.send_ctrl_alt_del().await) };
        tokio::select! {
            has_ended = ends_within(limit, message) => Ok(has_ended),
            error = keep_asking => Err(error),
            () = fall_back_to_ctrl_alt_del(limit, written, press), if !force => Ok(false),
        }
    };

    let watch = client.watch_ending().await.ok();

    let has_shut_down =
        !timeout.is_zero() && ask(false, timeout, "waiting for the guest to shut down").await?;
    let mut is_gone = has_shut_down || ask(true, EXIT_TIMEOUT, "forcing it").await?;
    // The VMM gets its full time to exit after the last poll that finds it flushing.
    let mut was_flushing = true;
    while !is_gone && was_flushing {
        let status = client.status().await;
        was_flushing = status.as_ref().is_ok_and(|status| status.flushing);
        is_gone = !matches!(status, Err(ClientError::Silent(_)))
            && ends_within(EXIT_TIMEOUT, "writing out its disks").await;
    }
    if !is_gone {
        let process = process
                .as_ref()
                .with_context(|| format!("{name} does not answer, and its process cannot be found from here; `ss -xlp` shows which one to kill"))?;
        pidfd_send_signal(process, Signal::KILL)
            .with_context(|| format!("{name} does not answer, and cannot be killed"))?;
        ensure!(
            ends_within(EXIT_TIMEOUT, "killing it").await,
            "{name} was killed, but is stuck in the kernel; check its disks"
        );
        tracing::warn!("{name} could not write out its disks, if it has any");
        writeln!(std::io::stdout(), "{name} did not answer, and was killed")?;
        return Ok(ExitCode::SUCCESS);
    }
    let ending = async { watch?.ending().await }.await;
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
