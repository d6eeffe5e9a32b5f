//! The guest of a pod, which containers join while it runs.
//!
//! Two processes take part. The caller, which is root and is not confined, holds a [`PodGuest`].
//! That starts a VMM, which runs [`PodVmm`] and confines itself. The caller mounts what the guest
//! may have in a folder that they share, and sends the VMM orders over its standard input. The VMM
//! ends its guest when that closes.

mod forward;
mod guest;
mod leftovers;
mod network;
mod orders;
mod shared_folder;
mod size;
mod vmm;

pub use self::guest::{PodGuest, SharedVolume, VmmProgram};
pub use self::leftovers::Leftovers;
pub use self::orders::{PodSpec, Priority};
pub use self::shared_folder::{Access, clone_mount, on_own_thread};
pub use self::size::GuestSize;
pub use self::vmm::PodVmm;
