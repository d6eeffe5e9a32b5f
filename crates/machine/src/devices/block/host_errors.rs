//! What one disk does about the host's errors: it waits for room, or passes them on to the guest.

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
    id: String,
    /// What messages call the disk.
    name: String,
    /// While a request is waiting for room, when it is tried next.
    retry_at: Option<Instant>,
    waits: u32,
    is_abandoned: bool,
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
            is_abandoned: false,
            has_failed: false,
        }
    }

    /// Starts afresh, for another image.
    pub fn reset(&mut self, name: String) {
        self.end_wait();
        *self = Self::new(Arc::clone(&self.health), &self.id, name);
    }

    /// The time before which no request may be tried.
    pub fn blocked_until(&self, now: Instant) -> Option<Instant> {
        self.retry_at.filter(|&time| time > now)
    }

    /// Whether every request must fail. See [`DiskHealth::give_up`].
    pub fn is_abandoned(&self) -> bool {
        self.is_abandoned
    }

    /// Records a request's error. Returns whether the request is to wait, and be tried again.
    pub fn must_wait_after(&mut self, error: &io::Error, now: Instant) -> bool {
        let lacks_room = matches!(
            error.kind(),
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge
        );
        let waits = lacks_room && self.health.when_full == WhenFull::Wait;
        let no_room = || format!("the host has no room for a write to {}: {error}", self.name);
        if waits && !self.health.has_given_up() {
            if self.retry_at.replace(now + RETRY_PERIOD).is_none() {
                self.waits += 1;
                if self.waits <= LOGGED_WAITS {
                    tracing::warn!("{}; the write is held back", no_room());
                }
                self.health.set_waiting(&self.id, Some(no_room()));
            }
            return true;
        }
        if waits {
            self.is_abandoned = true;
            self.health.set_failure(no_room());
        } else if !std::mem::replace(&mut self.has_failed, true) {
            let message = format!("{} failed: {error}", self.name);
            tracing::error!("{message}; the guest gets I/O errors, and no more are logged");
            self.health.set_failure(message);
        }
        false
    }

    /// Call this when no request is waiting any more.
    pub fn end_wait(&mut self) {
        if self.retry_at.take().is_some() {
            self.health.set_waiting(&self.id, None);
            if self.waits <= LOGGED_WAITS && !self.is_abandoned {
                tracing::info!("no write to {} is held back any more", self.name);
            }
        }
    }
}
