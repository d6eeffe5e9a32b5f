//! The folder that `ebb snapshot` writes and `ebb run --restore` reads: both files, and a copy of each writable disk.

mod destination;
mod restore;
mod save;

pub use self::restore::Overrides;
pub(crate) use self::restore::{NamedCopies, open};
pub use self::save::save;
use super::Snapshot;

const STATE: &str = "state";
const MEMORY: &str = "memory";
/// The root image of a guest that runs ebb's init.
const IMAGE: &str = "image";

fn disk_name(index: usize) -> String {
    format!("disk{index}.img")
}

/// Where [`IMAGE`] is among the snapshot's images, if it has one.
fn root_image_index(snapshot: &Snapshot) -> Option<usize> {
    snapshot.has_init.then_some(snapshot.config.disks.len())
}
