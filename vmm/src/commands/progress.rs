//! Following a balloon as it moves, with a progress bar where standard error is a terminal.

use std::time::{Duration, Instant};

use ebb_api::firecracker::State;
use ebb_api::{Client, ClientError, Status};

use crate::display::bar;

pub const POLL_PERIOD: Duration = Duration::from_millis(100);
/// A balloon that gets no closer to its target for this long counts as stalled.
const BALLOON_STALL_TIMEOUT: Duration = Duration::from_secs(5);

/// Detects when the balloon's distance from its target stops shrinking.
struct StallDetector {
    least_distance: u64,
    last_progress: Instant,
}

impl StallDetector {
    fn new() -> Self {
        Self { least_distance: u64::MAX, last_progress: Instant::now() }
    }

    fn has_stalled(&mut self, distance: u64) -> bool {
        if distance < self.least_distance {
            self.least_distance = distance;
            self.last_progress = Instant::now();
        }
        self.last_progress.elapsed() >= BALLOON_STALL_TIMEOUT
    }
}

/// The guest's status, once any save that has paused it is over.
pub async fn status_after_save(client: &Client) -> Result<Status, ClientError> {
    loop {
        let status = client.status().await?;
        if !status.saving {
            return Ok(status);
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
}

/// Waits until the balloon is at its target or has stopped short of it.
pub async fn wait_for_balloon(
    client: &Client,
    message: &'static str,
) -> Result<Status, ClientError> {
    let distance =
        |status: &Status| status.balloon.actual_bytes.abs_diff(status.balloon.target_bytes);
    let mut status = status_after_save(client).await?;
    let initial_distance = distance(&status);
    let mut detector = StallDetector::new();
    let bar = bar(message, initial_distance);
    while distance(&status) > 0
        && cannot_move(&status).is_none()
        && !detector.has_stalled(distance(&status))
    {
        tokio::time::sleep(POLL_PERIOD).await;
        status = status_after_save(client).await?;
        bar.set_position(initial_distance.saturating_sub(distance(&status)));
    }
    Ok(status)
}

/// The reason why the balloon cannot change size at present, if there is one.
pub fn cannot_move(status: &Status) -> Option<&'static str> {
    if status.state == State::Paused {
        Some("the guest is paused")
    } else if status.balloon.driver.is_some() {
        None
    } else if status.managed.is_some() {
        Some("the guest has no balloon, or has not loaded virtio_balloon")
    } else {
        Some("the guest has not loaded virtio_balloon")
    }
}

/// Rewords the error of a command whose guest has stopped since the command began. `being` is a
/// participle, such as "trimmed".
pub fn reword_if_stopped(error: anyhow::Error, being: &str) -> anyhow::Error {
    match error.downcast_ref() {
        Some(ClientError::NotRunning(name) | ClientError::Stopped(name)) => {
            anyhow::anyhow!("{name} stopped while it was being {being}")
        }
        _ => error,
    }
}
