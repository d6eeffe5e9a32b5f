//! What a device supplies to a transport.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;
use vm_memory::GuestMemoryMmap;

use crate::{Fault, Ring};

/// The part of a device that a driver sees through registers.
pub struct Description {
    /// The name used in logs and for the device's thread.
    pub name: String,
    /// The virtio device ID.
    pub id: u32,
    /// The device's own feature bits.
    pub features: u64,
    /// The maximum size of each queue. Each is a power of two.
    pub queue_sizes: Vec<u16>,
    /// The configuration space.
    pub config: Arc<dyn ConfigSpace>,
}

/// A device's configuration space. It is used on vCPU threads, so it must never wait for the device.
pub trait ConfigSpace: Send + Sync {
    /// Reads from `offset` into `data`, which the caller has zeroed.
    fn read(&self, offset: usize, data: &mut [u8]);

    /// Writes `data` at `offset`, if the driver may write there.
    fn write(&self, _offset: usize, _data: &[u8]) {}
}

/// A configuration space that never changes.
impl ConfigSpace for Vec<u8> {
    fn read(&self, offset: usize, data: &mut [u8]) {
        read_config_bytes(self, offset, data);
    }
}

/// One that the device rewrites.
impl ConfigSpace for Mutex<Vec<u8>> {
    fn read(&self, offset: usize, data: &mut [u8]) {
        read_config_bytes(&self.lock(), offset, data);
    }
}

/// Copies bytes from `space` at `offset` into `data`, stopping at the end of either.
pub fn read_config_bytes(space: &[u8], offset: usize, data: &mut [u8]) {
    data.iter_mut().zip(space.iter().skip(offset)).for_each(|(byte, value)| *byte = *value);
}

/// The part of a device that does the work, on a thread of its own.
pub trait Device: Send + 'static {
    /// Called once, before anything else.
    fn describe(&self) -> Description;

    /// The RAM that its rings and buffers are in.
    fn memory(&self) -> &GuestMemoryMmap;

    /// Called when the driver sets `DRIVER_OK`. `rings` has an entry for every queue, even those
    /// not set up.
    fn activate(&mut self, _features: u64, _rings: &[Ring]) {}

    /// Does a bounded amount of work, and returns when to be called again if nothing else happens.
    ///
    /// It is called on activation and after every notification, and checks all its queues. While the
    /// device is inactive, `rings` is empty. While it is paused, this is not called at all.
    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault>;

    /// An extra file descriptor to poll, if any. [`Self::serve`] is called when it becomes readable.
    fn input(&self) -> Option<Arc<OwnedFd>> {
        None
    }

    /// The driver has reset the device, and may reuse all its memory once this returns.
    fn reset(&mut self) {}
}
