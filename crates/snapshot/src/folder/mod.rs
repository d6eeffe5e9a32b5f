//! The folder that `ebb snapshot` writes and `ebb run --restore` reads. It holds the state file, the
//! memory file, a copy of each writable disk, and the root image and the modules of a guest that
//! runs ebb's init.

mod destination;
mod restore;
mod save;

use std::ffi::OsStr;

pub use self::restore::{DiskCopies, Folder};
pub use self::save::save;

const STATE: &str = "state";
const MEMORY: &str = "memory";

fn disk_name(index: usize) -> String {
    format!("disk{index}.img")
}

/// Whether [`disk_name`] gives this name for some index.
fn is_disk_name(name: &OsStr) -> bool {
    let index = || name.to_str()?.strip_prefix("disk")?.strip_suffix(".img")?.parse().ok();
    index().is_some_and(|index| name == &*disk_name(index))
}
