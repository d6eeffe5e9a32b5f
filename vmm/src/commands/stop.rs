//! `ebb stop`.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use ebb_api::{Client, ClientError};
use indicatif::{ProgressBar, ProgressFinish};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::progress::POLL_PERIOD;

/// A guest that is still booting misses a press of its button.
const PRESS_PERIOD: Duration = Duration::from_secs(2);
/// The button alone is tried for this fraction of the timeout, and then Ctrl-Alt-Del too.
const BUTTON_SHARE: u32 = 3;
/// How long the monitor gets to end once it has been told to.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

pub async fn run(client: &Client, timeout: Duration) -> anyhow::Result<()> {
    let name = client.name();
    let pid = match client.pid() {
        Err(ClientError::Busy(_)) => None,
        pid => pid?,
    };
    // From another PID namespace there is no process to watch, and the socket has to do.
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
    // The monitor may be gone before its reply is out, or be slow to give it because its guest is
    // writing out its disks. So only the process says how a request went.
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
        "has shut down"
    } else if ask(true, EXIT_PATIENCE, "forcing it").await? {
        "was stopped by force"
    } else {
        let process = process
                .as_ref()
                .with_context(|| format!("{name} does not answer, and its process cannot be found from here; `ss -xlp` shows which one to kill"))?;
        pidfd_send_signal(process, Signal::KILL)
            .with_context(|| format!("{name} does not answer, and cannot be killed"))?;
        ensure!(
            ends_within(EXIT_PATIENCE, "killing it").await,
            "{name} was killed, but is stuck in the kernel; check its disks"
        );
        "did not answer, and was killed"
    };
    Ok(writeln!(std::io::stdout(), "{name} {outcome}")?)
}
