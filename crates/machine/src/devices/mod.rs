//! The devices other than the balloon, which has a crate of its own.

mod activity;
mod block;
mod console;
mod entropy;
mod fingerprint;
mod image_file;
mod kernel_messages;
mod net;
mod pmem;
mod rate_limiter;
mod spool;
mod vectored;
pub mod vsock;

pub use activity::Activity;
pub use block::{Block, DiskHealth, DiskTotals, WhenFull};
pub use console::Console;
pub(crate) use console::UartState;
pub use entropy::Entropy;
pub use fingerprint::Fingerprint;
pub(crate) use image_file::ImageFile;
pub use image_file::{check_image, is_image_in_use};
pub(crate) use kernel_messages::LastMessage;
pub use net::{Net, NetTotals, attach_tap};
pub use pmem::Pmem;
pub(crate) use pmem::map_pmem;
pub use rate_limiter::RateLimiter;

/// Indirect descriptors let a request with many buffers take only one entry of the queue.
const INDIRECT_DESCRIPTORS: u64 = 1 << virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

/// A descriptor chain is under 4 GiB, so this never saturates.
fn used_length(bytes: usize) -> u32 {
    bytes.try_into().unwrap_or(u32::MAX)
}
