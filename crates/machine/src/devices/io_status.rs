//! What a guest's devices report to the rest of the VMM. Reading it never waits for a device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tokio::sync::Notify;

use super::{Activity, DiskHealth};

/// The counters and the status that all of a guest's devices share.
#[derive(Clone, Default)]
pub struct IoStatus {
    /// Totals over all the disks.
    pub disk_totals: Arc<DiskTotals>,
    /// Whether a disk is waiting for space on the host, or has failed.
    pub disk_health: Arc<DiskHealth>,
    /// Totals over all the interfaces.
    pub net_totals: Arc<NetTotals>,
    /// When the guest last did I/O that shows it to be active.
    pub activity: Arc<Activity>,
}

/// I/O totals over all of a guest's disks.
#[derive(Default)]
pub struct DiskTotals {
    /// Bytes read.
    pub read: AtomicU64,
    /// Bytes written.
    pub written: AtomicU64,
    /// Notified when `written` reaches `awaited`.
    has_written: Notify,
    awaited: AtomicU64,
}

impl DiskTotals {
    pub(super) fn add_written(&self, bytes: u64) {
        let before = self.written.fetch_add(bytes, SeqCst);
        if (before + 1..=before + bytes).contains(&self.awaited.load(SeqCst)) {
            self.has_written.notify_one();
        }
    }

    /// Waits until `written` is at least `total`, and returns it. Only one task may wait at a time.
    pub async fn wait_for_written(&self, total: u64) -> u64 {
        self.awaited.store(total, SeqCst);
        loop {
            match self.written.load(SeqCst) {
                written if written >= total => return written,
                _ => self.has_written.notified().await,
            }
        }
    }
}

/// Totals over all of a guest's interfaces.
#[derive(Default)]
pub struct NetTotals {
    /// Bytes that the guest has received.
    pub received: AtomicU64,
    /// Bytes that the guest has sent.
    pub sent: AtomicU64,
}
