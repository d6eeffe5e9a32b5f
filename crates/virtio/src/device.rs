//! The traits that a device implements, so that a transport can run it.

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

/// A device's configuration space. Its methods are called on vCPU threads, so they must never wait
/// for the device's thread.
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

/// A configuration space that the device can change, but the driver cannot.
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
    /// Describes the device to its transport, which calls this once, before any other method.
    fn describe(&self) -> Description;

    /// The guest RAM that holds the device's rings and buffers.
    fn memory(&self) -> &GuestMemoryMmap;

    /// Called when the driver sets `DRIVER_OK`. `rings` has an entry for every queue, even those
    /// not set up.
    fn activate(&mut self, _features: u64, _rings: &[Ring]) {}

    /// Does one bounded batch of work. Returns the time at which to call this again even without a
    /// notification: `now` if work is left, and `None` if the device needs no timer.
    ///
    /// This is called on activation and after every notification. A notification does not say which
    /// queue it is for, so the device must check all of them. While the device is inactive, `rings`
    /// is empty. While it is paused, this is not called at all.
    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault>;

    /// An extra file descriptor to poll, if any. [`Self::serve`] is called when it becomes
    /// readable.
    fn input(&self) -> Option<Arc<OwnedFd>> {
        None
    }

    /// Called when the driver resets the device. Once this returns, the guest may reuse all the
    /// memory that it has given to the device.
    fn reset(&mut self) {}
}
