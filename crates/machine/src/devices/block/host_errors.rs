//! How a disk handles I/O errors from the host. It either waits for free space and retries the
//! request, or passes the error on to the guest.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::devices::{DiskHealth, WhenFull};

/// The kernel has no way to announce free space, so a request is tried again this often.
const RETRY_PERIOD: Duration = Duration::from_millis(250);
/// A guest can fill and free the host's disk over and over, so only the first few waits are logged.
const LOGGED_WAITS: u32 = 5;

pub struct HostErrors {
    health: Arc<DiskHealth>,
    /// The disk's ID, which is its key in [`DiskHealth`].
    id: String,
    /// The disk's name in messages.
    name: String,
    /// While a request is waiting for room, when it is tried next.
    retry_at: Option<Instant>,
    /// How many times the disk has started to wait for room.
    waits: u32,
    fails_all_requests: bool,
    /// Whether an error has been passed to the guest. Only the first is logged.
    has_failed: bool,
}

impl HostErrors {
    pub fn new(health: Arc<DiskHealth>, id: &str, name: String) -> Self {
        Self {
            health,
            id: id.into(),
            name,
            retry_at: None,
            waits: 0,
            fails_all_requests: false,
            has_failed: false,
        }
    }

    /// Clears the state when the disk gets another image, which messages call `name`.
    pub fn reset(&mut self, name: String) {
        self.end_wait();
        *self = Self::new(Arc::clone(&self.health), &self.id, name);
    }

    /// The time before which no request may be tried.
    pub fn blocked_until(&self, now: Instant) -> Option<Instant> {
        self.retry_at.filter(|&time| time > now)
    }

    /// Whether every request must fail. See [`DiskHealth::give_up`].
    pub fn fails_all_requests(&self) -> bool {
        self.fails_all_requests
    }

    /// Records a request's error. Returns whether the request is to wait, and be tried again.
    pub fn must_wait_after(&mut self, error: &io::Error, now: Instant) -> bool {
        let lacks_room = matches!(
            error.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
        );
        let should_wait = lacks_room && self.health.when_full == WhenFull::Wait;
        let no_room = || format!("the host has no room for a write to {}: {error}", self.name);
        if should_wait && !self.health.has_given_up() {
            let is_new_wait = self.retry_at.is_none();
            self.retry_at = Some(now + RETRY_PERIOD);
            if is_new_wait {
                self.waits += 1;
                if self.waits <= LOGGED_WAITS {
                    tracing::warn!("{}; the write is held back", no_room());
                }
                self.health.set_waiting(&self.id, Some(no_room()));
            }
            return true;
        }
        if should_wait {
            self.fails_all_requests = true;
            self.health.set_failure(no_room());
        } else if !self.has_failed {
            self.has_failed = true;
            let message = format!("{} failed: {error}", self.name);
            tracing::error!("{message}; the guest gets I/O errors, and no more are logged");
            self.health.set_failure(message);
        }
        false
    }

    /// Records that no request is waiting for room any more.
    pub fn end_wait(&mut self) {
        if self.retry_at.take().is_some() {
            self.health.set_waiting(&self.id, None);
            if self.waits <= LOGGED_WAITS && !self.fails_all_requests {
                tracing::info!("no write to {} is held back any more", self.name);
            }
        }
    }
}
