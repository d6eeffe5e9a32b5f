//! What the device shares with the rest of the monitor and with the driver's configuration space.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use ebb_memory::PAGE_SIZE;
use ebb_metrics::Discards;
use ebb_virtio::{ConfigSpace, Link, read_config_bytes};
use parking_lot::{Condvar, Mutex};

use crate::Statistics;

const ACTUAL_OFFSET: usize = 4;
const POISON_OFFSET: usize = 12;

/// The host's handle on a balloon. Nothing here waits for a discard.
pub struct Control {
    link: Arc<Link>,
    totals: Arc<Mutex<Discards>>,
    target_pages: AtomicU32,
    /// The configuration space as the driver has written it. Its `actual` is only ever read back.
    written: Mutex<[u8; 16]>,
    pub(crate) held: AtomicU64,
    pub(crate) features: AtomicU64,
    pub(crate) wants_statistics: AtomicBool,
    pub(crate) wants_lazy_dropped: AtomicBool,
    statistics: Mutex<Option<Statistics>>,
    statistics_arrived: Condvar,
}

impl Control {
    pub(crate) fn new(link: Arc<Link>, totals: Arc<Mutex<Discards>>) -> Self {
        Self {
            link,
            totals,
            target_pages: AtomicU32::new(0),
            written: Mutex::default(),
            held: AtomicU64::new(0),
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
            self.link.config_changed();
        }
    }

    /// Bytes that the guest is asked to keep in the balloon.
    pub fn target(&self) -> u64 {
        u64::from(self.target_pages.load(SeqCst)) * PAGE_SIZE
    }

    /// Bytes in the balloon by the host's own books, whatever the guest claims.
    pub fn actual(&self) -> u64 {
        self.held.load(SeqCst)
    }

    /// The [features](crate::feature) that the driver took, or `None` if no driver is running.
    pub fn driver_features(&self) -> Option<u64> {
        Some(self.features.load(SeqCst)).filter(|&features| features != 0)
    }

    /// Asks the device to drop the memory that it has freed lazily.
    pub fn drop_lazy(&self) {
        self.wants_lazy_dropped.store(true, SeqCst);
        self.link.wake();
    }

    /// What has become of reported and ballooned memory.
    pub fn discards(&self) -> Discards {
        self.totals.lock().clone()
    }

    /// The guest's latest statistics. If they are older than `max_age`, it is asked for new ones and
    /// given `patience` to answer. An idle guest is so left asleep until somebody wants to know.
    pub fn statistics(&self, max_age: Duration, patience: Duration) -> Option<Statistics> {
        let asked = Instant::now();
        let is_stale = |latest: &mut Option<Statistics>| {
            latest.is_none_or(|latest| asked.saturating_duration_since(latest.received) > max_age)
        };
        let mut latest = self.statistics.lock();
        if is_stale(&mut latest) && self.features.load(SeqCst) & crate::feature::STATISTICS != 0 {
            self.wants_statistics.store(true, SeqCst);
            self.link.wake();
            self.statistics_arrived.wait_while_for(&mut latest, is_stale, patience);
        }
        *latest
    }

    pub(crate) fn publish(&self, statistics: Statistics) {
        *self.statistics.lock() = Some(statistics);
        self.statistics_arrived.notify_all();
    }

    pub(crate) fn has_nonzero_poison(&self) -> bool {
        self.written.lock()[POISON_OFFSET..] != [0; 4]
    }

    /// Forgets what the last driver said. The target is the host's, and stays.
    pub(crate) fn forget_driver(&self) {
        self.features.store(0, SeqCst);
        *self.written.lock() = [0; 16];
        *self.statistics.lock() = None;
    }
}

impl ConfigSpace for Control {
    fn read(&self, offset: usize, data: &mut [u8]) {
        let mut space = *self.written.lock();
        space[..4].copy_from_slice(&self.target_pages.load(SeqCst).to_le_bytes());
        read_config_bytes(&space, offset, data);
    }

    fn write(&self, offset: usize, data: &[u8]) {
        let mut space = self.written.lock();
        for ((index, byte), value) in space.iter_mut().enumerate().skip(offset).zip(data) {
            if [ACTUAL_OFFSET, POISON_OFFSET].contains(&(index & !3)) {
                *byte = *value;
            }
        }
    }
}
