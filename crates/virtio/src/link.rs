//! The two signals between a driver and a device.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};

use rustix::event::{EventfdFlags, eventfd};
use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};

/// A device's kick and interrupt. One kick serves all its queues.
pub struct Link {
    kick: OwnedFd,
    interrupt: OwnedFd,
    pub(crate) causes: AtomicU32,
    pub(crate) config_generation: AtomicU32,
    pub(crate) needs_reset: AtomicBool,
}

impl Link {
    /// Makes the two eventfds.
    pub fn new() -> io::Result<Arc<Self>> {
        let event = || eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        Ok(Arc::new(Self {
            kick: event()?,
            interrupt: event()?,
            causes: AtomicU32::new(0),
            config_generation: AtomicU32::new(0),
            needs_reset: AtomicBool::new(false),
        }))
    }

    /// The eventfd that wakes the device.
    pub fn kick_fd(&self) -> BorrowedFd<'_> {
        self.kick.as_fd()
    }

    /// The eventfd that interrupts the driver.
    pub fn interrupt_fd(&self) -> BorrowedFd<'_> {
        self.interrupt.as_fd()
    }

    /// Wakes the device's thread.
    pub fn kick(&self) {
        signal(&self.kick);
    }

    /// Tells the driver that the configuration space has changed.
    pub fn config_changed(&self) {
        self.config_generation.fetch_add(1, SeqCst);
        self.raise(VIRTIO_MMIO_INT_CONFIG);
    }

    pub(crate) fn buffers_used(&self) {
        self.raise(VIRTIO_MMIO_INT_VRING);
    }

    fn raise(&self, cause: u32) {
        self.causes.fetch_or(cause, SeqCst);
        signal(&self.interrupt);
    }
}

fn signal(event: &OwnedFd) {
    // This fails only when the counter is full, and then the reader is awake anyway.
    let _ = rustix::io::write(event, &1u64.to_ne_bytes());
}
