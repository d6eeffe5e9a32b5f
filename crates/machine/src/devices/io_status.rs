//! What a guest's devices report to the rest of the VMM. Reading it never waits for a device.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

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
}

/// Totals over all of a guest's interfaces.
#[derive(Default)]
pub struct NetTotals {
    /// Bytes that the guest has received.
    pub received: AtomicU64,
    /// Bytes that the guest has sent.
    pub sent: AtomicU64,
}
