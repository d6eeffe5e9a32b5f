//! Following a balloon as it moves, with a progress bar where standard error is a terminal.

use std::time::{Duration, Instant};

use ebb_api::{Client, ClientError, Status};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub const POLL_PERIOD: Duration = Duration::from_millis(100);
/// A balloon that has not set a new record in this time has stopped.
const STALL: Duration = Duration::from_secs(5);

pub fn bar(message: &'static str, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{wide_bar}] {bytes} of {total_bytes}")
        .expect("a valid template");
    ProgressBar::new(bytes)
        .with_style(style.progress_chars("=> "))
        .with_message(message)
        .with_finish(ProgressFinish::AndClear)
}

/// Notices when a distance stops shrinking.
pub struct Watch {
    least: u64,
    since: Instant,
}

impl Watch {
    pub fn new() -> Self {
        Self { least: u64::MAX, since: Instant::now() }
    }

    pub fn has_stalled(&mut self, distance: u64) -> bool {
        if distance < self.least {
            (self.least, self.since) = (distance, Instant::now());
        }
        self.since.elapsed() >= STALL
    }
}

/// Waits until the balloon is at its target or has stopped short of it.
pub async fn follow(client: &Client, message: &'static str) -> Result<Status, ClientError> {
    let distance =
        |status: &Status| status.balloon.actual_bytes.abs_diff(status.balloon.target_bytes);
    let mut status = client.status().await?;
    let (whole, mut watch) = (distance(&status), Watch::new());
    let bar = bar(message, whole);
    while distance(&status) > 0
        && super::cannot_move(&status).is_none()
        && !watch.has_stalled(distance(&status))
    {
        tokio::time::sleep(POLL_PERIOD).await;
        status = client.status().await?;
        bar.set_position(whole.saturating_sub(distance(&status)));
    }
    Ok(status)
}
