//! What the machine needs of every virtio device, beyond serving its queues.

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::bail;
use ebb_memory::BalloonedPages;
use ebb_share::Volume;
pub use ebb_snapshot::format::DeviceId;
use ebb_snapshot::format::DeviceState;
use ebb_virtio::Notifiers;

use super::ImageFile;
use crate::config::RateLimit;

/// A virtio device as a part of a machine. The machine finds a device by its ID, and does
/// everything to it through this trait, between two batches of the device's work.
pub trait MachineDevice: ebb_virtio::Device {
    /// The device's ID, which must be the same in a clone.
    fn id(&self) -> DeviceId;

    /// Saves what a paused device needs, beyond its transport, to continue in a clone.
    fn save(&mut self) -> anyhow::Result<Option<DeviceState>> {
        Ok(None)
    }

    /// Prepares a new device to continue in a clone. `state` is what [`Self::save`] returned. The
    /// transport has been restored already.
    fn restore(&mut self, _state: Option<&DeviceState>) -> anyhow::Result<()> {
        Ok(())
    }

    /// Gives the device a new back end. `notifiers` can tell the driver of a configuration change.
    fn set_backend(&mut self, backend: Backend, _notifiers: &Notifiers) -> anyhow::Result<()> {
        backend.refuse(&self.id())
    }

    /// Called once the guest has ended, since the process may exit without dropping the device.
    fn shut_down(&mut self) {}

    /// The image file that the device serves. A snapshot records which file that is, and the
    /// guest's status says how much of it is in the host's page cache.
    fn image(&self) -> Option<Arc<ImageFile>> {
        None
    }

    /// The guest pages that the device knows to be unused. A snapshot leaves their contents out.
    fn unused_pages(&mut self) -> Option<BalloonedPages> {
        None
    }
}

/// A new back end for a device of a machine that has started, or new limits on its back end.
pub enum Backend {
    /// Another image for a disk, or the same one at its new size. The caller's thread opens it.
    DiskImage(PathBuf),
    /// The rate limit of a disk.
    DiskLimit(RateLimit),
    /// The rate limits of a network interface.
    NetLimits {
        /// The limit on what the guest receives.
        rx: RateLimit,
        /// The limit on what the guest sends.
        tx: RateLimit,
    },
    /// A connected socket, which the vsock device treats as if its own listener had accepted it.
    VsockConnection(UnixStream, Caller),
    /// The volume with this index, or `None` to stop sharing that one.
    Volume(usize, Option<Volume>),
}

impl Backend {
    /// The error for a device that has no use for this kind of back end.
    pub fn refuse(self, device: &DeviceId) -> anyhow::Result<()> {
        bail!("the device {device} does not take that kind of back end")
    }
}

/// Who has opened a connection to the guest.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// A program of the host, such as `ebb exec`.
    Program,
    /// The VMM, to talk to ebb's init.
    Vmm,
}
