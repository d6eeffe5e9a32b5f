//! `ebb stop`.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ebb_api::{Client, ClientError};
use indicatif::{ProgressBar, ProgressFinish};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::progress::POLL_PERIOD;

/// The power button is pressed repeatedly, because a guest that is still booting misses it.
const PRESS_PERIOD: Duration = Duration::from_secs(2);
/// The power button alone is tried for `timeout / BUTTON_SHARE`. After that, Ctrl-Alt-Del is sent too.
const BUTTON_SHARE: u32 = 3;
/// The disks count as quiet once the guest has written nothing for this long.
const QUIET_TIME: Duration = Duration::from_secs(1);
/// How long to wait for the VMM to exit after a forced stop or `SIGKILL`.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn run(client: &Client, timeout: Duration) -> anyhow::Result<()> {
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
        let (started, spinner) =
            (Instant::now(), ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear));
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
        // Firecracker's kernels have no driver for the button. This comes second because a guest whose init
        // does not handle the keys resets at once, without writing out its disks.
        let fall_back = async {
            tokio::time::sleep(limit / BUTTON_SHARE).await;
            let _ = tokio::time::timeout(limit / BUTTON_SHARE, wait_for_quiet_disks(client)).await;
            loop {
                // A VMM that was started before an upgrade may refuse this.
                let _ = client.send_ctrl_alt_del().await;
                tokio::time::sleep(PRESS_PERIOD).await;
            }
        };
        tokio::select! {
            has_ended = ends_within(limit, message) => Ok(has_ended),
            error = keep_asking => Err(error),
            never = fall_back, if !force => never,
        }
    };

    let outcome = if !timeout.is_zero()
        && ask(false, timeout, "waiting for the guest to shut down").await?
    {
        // A VMM that exits by itself removes its socket.
        if client.has_stale_socket() {
            "was killed before it had shut down"
        } else {
            "has shut down"
        }
    } else if ask(true, EXIT_TIMEOUT, "forcing it").await? {
        "was stopped by force"
    } else {
        let process = process
                .as_ref()
                .with_context(|| format!("{name} does not answer, and its process cannot be found from here; `ss -xlp` shows which one to kill"))?;
        pidfd_send_signal(process, Signal::KILL)
            .with_context(|| format!("{name} does not answer, and cannot be killed"))?;
        ensure!(
            ends_within(EXIT_TIMEOUT, "killing it").await,
            "{name} was killed, but is stuck in the kernel; check its disks"
        );
        "did not answer, and was killed"
    };
    Ok(writeln!(std::io::stdout(), "{name} {outcome}")?)
}

/// A guest that is writing may be shutting down already, and Ctrl-Alt-Del could cut that short.
async fn wait_for_quiet_disks(client: &Client) {
    let written = async || client.status().await.ok().and_then(|status| status.disk_written_bytes);
    let mut before = written().await;
    while before.is_some() {
        tokio::time::sleep(QUIET_TIME).await;
        let now = written().await;
        if std::mem::replace(&mut before, now) == now {
            return;
        }
    }
}
