//! The code that all virtio devices share: validated virtqueues, a worker thread that serves them,
//! and the virtio-mmio transport. This crate does not depend on KVM, since [`Notifiers`] are plain
//! eventfds.

#![forbid(unsafe_code)]

mod buffers;
mod device;
mod fault;
mod mmio;
mod notifiers;
mod ring;
#[cfg(test)]
mod tests;
mod worker;

pub use buffers::{Buffers, MAX_BUFFERS, Request};
pub use device::{ConfigSpace, Description, Device, read_config_bytes};
pub use fault::Fault;
pub use mmio::{MMIO_SIZE, Mmio, MmioState, NOTIFY_OFFSET, read_empty_slot};
pub use notifiers::Notifiers;
pub use ring::{Chain, Ring};
pub use virtio_queue::QueueState;
