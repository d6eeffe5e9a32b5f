//! When to drop the host's page cache of a disk that only one guest uses.
//!
//! The guest has a cache of its own, so the host's copy only doubles the cost.

use std::time::{Duration, Instant};

/// The cache is dropped each time that this many bytes have gone through it.
const BATCH_BYTES: u64 = 16 << 20;
/// Dirty pages can be dropped only once they have been written back. So after the last request, the
/// cache is dropped again after each of these delays in turn. After the last of them the disk has
/// no timer.
const DELAYS: [Duration; 5] = [
    Duration::from_secs(1),
    Duration::from_secs(2),
    Duration::from_secs(4),
    Duration::from_secs(8),
    Duration::from_secs(16),
];

#[derive(Default)]
pub struct Eviction {
    /// Bytes through the cache since it was last dropped.
    bytes: u64,
    /// Whether the cache has been used since the last [`Self::take_due`], which restarts the timer.
    is_newly_used: bool,
    /// When the cache is next to be dropped, and the index in [`DELAYS`] of the current delay.
    timer: Option<(Instant, usize)>,
}

impl Eviction {
    /// The state for an image that has just been opened. An image that was copied just before is in
    /// the cache already, so the timer starts even if all of the guest's I/O is direct.
    pub fn for_new_image() -> Self {
        Self { is_newly_used: true, ..Self::default() }
    }

    /// Counts bytes that have gone through the cache.
    pub fn add(&mut self, bytes: u64) {
        self.bytes += bytes;
        self.is_newly_used = true;
    }

    /// Returns whether to drop the cache now. If so, the caller must do that, since the count of
    /// bytes is reset here.
    pub fn take_due(&mut self, now: Instant) -> bool {
        let start = |index: usize| DELAYS.get(index).map(|&delay| (now + delay, index));
        if std::mem::take(&mut self.is_newly_used) {
            self.timer = start(0);
        }
        match self.timer {
            Some((deadline, index)) if deadline <= now => self.timer = start(index + 1),
            _ if self.bytes >= BATCH_BYTES => {}
            _ => return false,
        }
        self.bytes = 0;
        true
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.timer.map(|(deadline, _)| deadline)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_disk_is_evicted_once_for_each_batch() {
        let mut eviction = Eviction::default();
        let now = Instant::now();
        let due = (0..64).filter(|_| {
            eviction.add(1 << 20);
            eviction.take_due(now)
        });
        assert_eq!(due.count(), 4);
    }

    #[test]
    fn an_idle_disk_is_evicted_a_few_times_and_then_has_no_timer() {
        let mut eviction = Eviction::default();
        let start = Instant::now();
        assert!(!eviction.take_due(start) && eviction.next_due().is_none());
        eviction.add(512);
        assert!(!eviction.take_due(start));
        let mut seconds = Vec::new();
        while let Some(due) = eviction.next_due() {
            assert!(eviction.take_due(due));
            seconds.push((due - start).as_secs());
        }
        assert_eq!(seconds, [1, 3, 7, 15, 31]);
    }
}
