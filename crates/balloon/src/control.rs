//! Balloon state that is shared between the device thread, the rest of the VMM and the
//! configuration space.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use ebb_memory::{Direction, Discards, FetchLimit, PAGE_SIZE, Paging};
use ebb_stats::GuestStats;
use ebb_virtio::{ConfigSpace, Notifiers, read_config_bytes};
use parking_lot::{Condvar, Mutex};

use crate::protocol::feature;

/// The offsets of `actual` and `poison_val`, the only fields of the configuration space that the
/// driver may write.
const ACTUAL_OFFSET: usize = 4;
const POISON_OFFSET: usize = 12;

/// The VMM's handle on a balloon. No method blocks on a discard in progress.
pub struct Control {
    notifiers: Arc<Notifiers>,
    totals: Arc<Mutex<Discards>>,
    paging: Arc<Paging>,
    /// Set when `paging` has a new request or limit that the device thread has not seen yet.
    pub(crate) has_paging_changed: AtomicBool,
    target_pages: AtomicU32,
    /// The configuration space as the driver has written it. The VMM ignores `actual`, and stores
    /// it only for the driver to read back.
    pub(crate) driver_config: Mutex<[u8; 16]>,
    /// The bytes in the balloon, as counted by the device from the inflate and deflate queues.
    pub(crate) ballooned_bytes: AtomicU64,
    /// The features that the driver has negotiated, or 0 while no driver is running.
    pub(crate) features: AtomicU64,
    /// Asks the device thread to request new statistics from the driver.
    pub(crate) wants_statistics: AtomicBool,
    /// Asks the device thread to reclaim the memory that was freed with `MADV_FREE`.
    pub(crate) wants_lazy_dropped: AtomicBool,
    /// The latest statistics, and when they arrived.
    statistics: Mutex<Option<(GuestStats, Instant)>>,
    statistics_arrived: Condvar,
}

impl Control {
    pub(crate) fn new(
        notifiers: Arc<Notifiers>,
        totals: Arc<Mutex<Discards>>,
        paging: Arc<Paging>,
    ) -> Self {
        Self {
            notifiers,
            totals,
            paging,
            has_paging_changed: AtomicBool::new(false),
            target_pages: AtomicU32::new(0),
            driver_config: Mutex::default(),
            ballooned_bytes: AtomicU64::new(0),
            features: AtomicU64::new(0),
            wants_statistics: AtomicBool::new(false),
            wants_lazy_dropped: AtomicBool::new(false),
            statistics: Mutex::default(),
            statistics_arrived: Condvar::new(),
        }
    }

    /// Asks the guest to keep this many bytes in the balloon.
    pub fn set_target(&self, bytes: u64) {
        let pages = u32::try_from(bytes / PAGE_SIZE).unwrap_or(u32::MAX);
        if self.target_pages.swap(pages, SeqCst) != pages {
            self.notifiers.config_changed();
        }
    }

    /// The number of bytes that the guest has been asked to keep in the balloon.
    pub fn target(&self) -> u64 {
        u64::from(self.target_pages.load(SeqCst)) * PAGE_SIZE
    }

    /// The number of bytes in the balloon. The device counts the inflated pages itself, and does
    /// not trust the `actual` field that the driver writes.
    pub fn actual(&self) -> u64 {
        self.ballooned_bytes.load(SeqCst)
    }

    /// The [features](crate::feature) that the driver negotiated, or `None` if no driver is
    /// running.
    pub fn driver_features(&self) -> Option<u64> {
        Some(self.features.load(SeqCst)).filter(|&features| features != 0)
    }

    /// Asks the device to reclaim the memory that it has freed lazily, with `MADV_FREE`.
    pub fn drop_lazy(&self) {
        self.wants_lazy_dropped.store(true, SeqCst);
        self.notifiers.wake();
    }

    /// Asks the device to move up to this many bytes of the guest's RAM to swap, or back.
    pub fn page(&self, direction: Direction, bytes: u64) {
        self.paging.request(direction, bytes);
        self.notify_paging_changed();
    }

    /// Limits how much of the guest's RAM the device may read back from swap.
    pub fn limit_fetching(&self, limit: FetchLimit) {
        self.paging.set_limit(limit);
        self.notify_paging_changed();
    }

    fn notify_paging_changed(&self) {
        self.has_paging_changed.store(true, SeqCst);
        self.notifiers.wake();
    }

    /// The progress of moving the guest's RAM to swap or back.
    pub fn paging(&self) -> &Paging {
        &self.paging
    }

    /// The counters of discarded and skipped memory.
    pub fn discards(&self) -> Discards {
        self.totals.lock().clone()
    }

    /// The guest's latest statistics. If they are older than `max_age`, this requests new ones and
    /// waits up to `timeout` for them. An idle guest is therefore woken only on demand.
    pub fn statistics(&self, max_age: Duration, timeout: Duration) -> Option<GuestStats> {
        let asked = Instant::now();
        let is_stale = |latest: &mut Option<(GuestStats, Instant)>| {
            latest.is_none_or(|(_, received)| asked.saturating_duration_since(received) > max_age)
        };
        let mut latest = self.statistics.lock();
        if is_stale(&mut latest) && self.features.load(SeqCst) & feature::STATISTICS != 0 {
            self.wants_statistics.store(true, SeqCst);
            self.notifiers.wake();
            self.statistics_arrived.wait_while_for(&mut latest, is_stale, timeout);
        }
        latest.map(|(stats, received)| stats.aged(received.elapsed()))
    }

    /// Stores new statistics, and wakes the callers that are waiting for them.
    pub(crate) fn publish_statistics(&self, stats: GuestStats) {
        *self.statistics.lock() = Some((stats, Instant::now()));
        self.statistics_arrived.notify_all();
    }

    pub(crate) fn has_nonzero_poison(&self) -> bool {
        self.driver_config.lock()[POISON_OFFSET..] != [0; 4]
    }

    /// Clears the state that the driver set. The target is set by the host, so it is kept.
    pub(crate) fn reset_driver_state(&self) {
        self.features.store(0, SeqCst);
        *self.driver_config.lock() = [0; 16];
        *self.statistics.lock() = None;
    }
}

impl ConfigSpace for Control {
    fn read(&self, offset: usize, data: &mut [u8]) {
        let mut space = *self.driver_config.lock();
        space[..4].copy_from_slice(&self.target_pages.load(SeqCst).to_le_bytes());
        read_config_bytes(&space, offset, data);
    }

    fn write(&self, offset: usize, data: &[u8]) {
        let mut space = self.driver_config.lock();
        for ((index, byte), value) in space.iter_mut().enumerate().skip(offset).zip(data) {
            let field_offset = index & !3;
            if [ACTUAL_OFFSET, POISON_OFFSET].contains(&field_offset) {
                *byte = *value;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn control() -> Control {
        Control::new(Notifiers::new().unwrap(), Arc::default(), Arc::default())
    }

    fn config_space(control: &Control) -> [u32; 4] {
        [0, 4, 8, 12].map(|offset| {
            let mut word = [0; 4];
            control.read(offset, &mut word);
            u32::from_le_bytes(word)
        })
    }

    #[test]
    fn a_driver_can_write_only_actual_and_the_poison_value_and_its_actual_is_ignored() {
        let control = control();
        control.set_target(3 * PAGE_SIZE + 1);
        control.write(0, &[1; 64]);
        assert_eq!(config_space(&control), [3, 0x0101_0101, 0, 0x0101_0101]);
        assert!(control.actual() == 0 && control.has_nonzero_poison());
        control.reset_driver_state();
        assert_eq!(config_space(&control), [3, 0, 0, 0]);
    }

    #[test]
    fn the_guest_is_asked_only_for_stale_statistics_and_only_if_it_has_the_queue() {
        let control = control();
        let asks = |max_age| {
            control.statistics(max_age, Duration::ZERO);
            control.wants_statistics.swap(false, SeqCst)
        };
        assert!(!asks(Duration::ZERO));
        control.features.store(feature::STATISTICS, SeqCst);
        assert!(asks(Duration::MAX));
        control.publish_statistics(GuestStats::default());
        std::thread::sleep(Duration::from_millis(2));
        assert!(!asks(Duration::MAX) && asks(Duration::from_millis(1)));
        assert!(control.statistics(Duration::MAX, Duration::ZERO).unwrap().age_ms >= 2);
    }
}
