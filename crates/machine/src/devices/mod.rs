//! The devices. The balloon's queues are served by a crate of its own.
//!
//! To add a virtio device, implement [`ebb_virtio::Device`] and [`MachineDevice`] for it, and add
//! the line that builds it to [`Machine::build`](crate::Machine::build).

mod activity;
mod attached;
mod balloon;
mod block;
mod console;
mod disk_health;
mod entropy;
mod image_file;
mod io_status;
mod kernel_messages;
mod machine_device;
mod net;
mod pmem;
mod rate_limiter;
pub mod share;
mod spool;
mod vectored;
pub mod vsock;

pub use activity::Activity;
pub(crate) use attached::AttachedDevice;
pub use block::Block;
pub use console::Console;
pub use disk_health::{DiskHealth, WhenFull};
pub use entropy::Entropy;
pub use image_file::{ImageFile, check_image};
pub use io_status::{DiskTotals, IoStatus, NetTotals};
pub(crate) use kernel_messages::LastMessage;
pub use machine_device::{Backend, Caller, DeviceId, MachineDevice};
pub use net::{Net, attach_tap};
pub(crate) use pmem::{Pmem, map_pmem};
pub use rate_limiter::RateLimiter;

/// Indirect descriptors let a request with many buffers take only one entry of the queue.
const INDIRECT_DESCRIPTORS: u64 = 1 << virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

/// Converts a byte count for the used ring. A descriptor chain is under 4 GiB, so this never
/// saturates.
fn used_length(bytes: usize) -> u32 {
    bytes.try_into().unwrap_or(u32::MAX)
}
