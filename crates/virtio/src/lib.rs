//! What every virtio device shares: checked rings, a thread to serve them on, and the virtio-mmio
//! register file. Nothing here knows of KVM; a [`Link`] is two eventfds that anything can wire up.

#![forbid(unsafe_code)]

mod buffers;
mod device;
mod link;
mod mmio;
mod ring;
mod worker;

pub use buffers::{Buffers, MAX_BUFFERS, Request};
pub use device::{ConfigSpace, Description, Device, Fault, read_config_bytes};
pub use link::Link;
pub use mmio::{MMIO_SIZE, Mmio, NOTIFY_OFFSET};
pub use ring::{Chain, Ring};
