//! A page allocator and virtio-balloon driver that give a guest's free memory back to its host.
//!
//! The crate needs neither `std` nor a heap. A kernel supplies virtio-drivers' [`Hal`] and
//! [`Transport`], a lock, and the time.
//!
//! ```
//! use ebb_guest_driver::{Allocator, Balloon, Config, Order, Settings, Usage, metadata_bytes};
//! # use ebb_loopback::{Hal as KernelHal, Machine};
//! # let machine = Machine::with_defaults(256 << 20)?;
//! # let (transport, direct_map, ram) = (machine.transport(), machine.direct_map(), machine.frames());
//! # let boot_alloc = |bytes| vec![0u8; bytes].leak();
//! # let clock = std::time::Instant::now();
//! # let uptime = || clock.elapsed();
//! # let wait_for_interrupt =
//! #     |until: Option<std::time::Duration>| machine.wait(until.map(|until| clock + until));
//!
//! // Any `lock_api::RawMutex` will do. This one needs spin's `lock_api` feature.
//! static PAGES: Allocator<spin::Mutex<()>> = Allocator::new(Settings::DEFAULT);
//!
//! // `ram` is a range of free frames. Its metadata lives elsewhere, as the host discards free pages.
//! PAGES.add_region(ram.clone(), boot_alloc(metadata_bytes(ram)))?;
//!
//! // SAFETY: all RAM is mapped at `direct_map`, and this is the only driver.
//! let mut balloon =
//!     unsafe { Balloon::<_, KernelHal, _>::new(transport, &PAGES, direct_map, Config::default()) }?;
//!
//! let block = PAGES.allocate(Order::PAGEBLOCK, Usage::Pinned)?;
//! PAGES.free(block)?;
//!
//! // The kernel's idle loop. This one ends when the driver has nothing left to do. A real one then
//! // sleeps until an interrupt, or until a free on another CPU makes `PAGES.needs_poll()` true.
//! while let Some(deadline) = balloon.poll(uptime())? {
//!     wait_for_interrupt(Some(deadline));
//!     balloon.ack_interrupt();
//! }
//! assert!(PAGES.counts().reported > PAGES.counts().total * 9 / 10);
//! # Ok::<(), Box<dyn std::error::Error + Send + Sync>>(())
//! ```
//!
//! - [`Allocator`] is a buddy allocator for any number of CPUs. It keeps [pinned and
//!   movable](Usage) pages in different pageblocks, and can [compact](Allocator::compact) the
//!   movable ones.
//! - [`Balloon`] reports free blocks at the chosen [`Pacing`], follows the host's target, sends
//!   statistics, and deflates when [an allocation would fail](Allocator::allocate_or_wait).
//!
//! [`Hal`]: virtio_drivers::Hal
//! [`Transport`]: virtio_drivers::transport::Transport

#![cfg_attr(not(test), no_std)]

mod allocator;
mod balloon;
mod units;

pub use allocator::{
    AllocError, Allocator, Compaction, Counts, FreeError, MAX_REGIONS, Mapping, Move, RegionError,
    Settings, Shuffle, Usage, metadata_bytes,
};
pub use balloon::{Balloon, Config, DeviceError, Pacing, Statistic, is_balloon};
pub use units::{Block, Frame, Order, PAGE_SIZE};
pub use {lock_api, virtio_drivers};
