//! The guest driver and the balloon device joined in one process, with no KVM.
//!
//! The memory, the rings, the registers, the device thread and the discards are the real ones. Only
//! the vCPU is missing: the driver runs on whichever thread holds the [`Transport`].

mod hal;
mod transport;

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ebb_balloon::{Balloon, Control, OfferedFeatures};
use ebb_guest_driver::Frame;
use ebb_memory::{Discarder, GuestRam, Options};
use ebb_virtio::{Mmio, Notifiers};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use self::hal::DmaPool;
pub use self::hal::Hal;
pub use self::transport::Transport;

/// An error from starting a [`Machine`].
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// Guest RAM with a running balloon device.
pub struct Machine {
    /// The guest's RAM.
    pub ram: Arc<GuestRam>,
    /// The host's handle on the balloon.
    pub control: Arc<Control>,
    /// The device's registers.
    pub mmio: Arc<Mmio>,
    pool: Arc<DmaPool>,
}

impl Machine {
    /// Maps the RAM and starts the device.
    pub fn new(options: Options, offer: OfferedFeatures) -> Result<Self, Error> {
        Self::with_ram(GuestRam::new(options)?, offer)
    }

    /// Starts the device on RAM that is mapped already.
    pub fn with_ram(ram: GuestRam, offer: OfferedFeatures) -> Result<Self, Error> {
        let ram = Arc::new(ram);
        let notifiers = Notifiers::new()?;
        let balloon =
            Balloon::new(Discarder::new(Arc::clone(&ram))?, offer, Arc::clone(&notifiers));
        let control = balloon.control();
        let mmio = Arc::new(Mmio::new(balloon, notifiers)?);
        Ok(Self { pool: DmaPool::new(Arc::clone(&ram)), ram, control, mmio })
    }

    /// A machine of `size` bytes, set up as `ebb run` would by default.
    pub fn with_defaults(size: u64) -> Result<Self, Error> {
        Self::new(Options { size, ..Options::default() }, OfferedFeatures::default())
    }

    /// Creates the driver's transport to the device. Use it with [`Hal`].
    pub fn transport(&self) -> Transport {
        Transport::new(Arc::clone(&self.mmio), Arc::clone(&self.pool))
    }

    /// Where physical address 0 is mapped.
    pub fn direct_map(&self) -> usize {
        self.ram.host_base()
    }

    /// The frames available to the guest's allocator: the first region of RAM, minus [`Hal`]'s DMA
    /// pool.
    pub fn frames(&self) -> Range<Frame> {
        let end =
            self.ram.memory().iter().next().and_then(|region| Frame::containing(region.len()));
        DmaPool::END..end.unwrap_or(DmaPool::END)
    }

    /// Sleeps until the device interrupts, or until `deadline`.
    pub fn wait(&self, deadline: Option<Instant>) {
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let interrupt = self.mmio.notifiers().interrupt_fd();
        // Waking early is harmless, and the eventfd does not block.
        let _ = poll(&mut [PollFd::new(&interrupt, PollFlags::IN)], timeout.as_ref());
        let _ = rustix::io::read(interrupt, &mut [0; 8]);
    }
}
