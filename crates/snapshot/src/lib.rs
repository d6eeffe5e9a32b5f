//! Snapshots as they are stored: a state file, a memory file, and the images of the disks.
//! `docs/snapshots.md` describes the files. This crate knows nothing of KVM or of HTTP.
//!
//! [`mod@format`] has the types of the state file. A snapshot is stored in one of two layouts:
//!
//! - A [`pair`] of files, which Firecracker's routes name and the VMM writes itself.
//! - A [`folder`], which `ebb snapshot` writes from a [`stream`] that the VMM sends it. A guest of
//!   `ebb run` therefore needs no permission to create files.

#![forbid(unsafe_code)]

mod fingerprint;
pub mod folder;
pub mod format;
mod images;
pub mod pair;
mod read;
pub mod stream;
mod write;

use std::fs::File;

pub use self::fingerprint::Fingerprint;
pub use self::format::Snapshot;
pub use self::images::{ImageRole, MODULES_DISK};
pub use self::read::format_version_of;

/// The caller's own check of a state file, such as whether it can build that machine. It runs before
/// any other file is read, and its error is reported with the state file's path.
pub type Validate = fn(&Snapshot) -> anyhow::Result<()>;

/// A snapshot whose files have been verified, and from which a clone can start.
pub struct Opened {
    /// The state. Its paths and fingerprints are those of the images that the clone is to open,
    /// which may be copies of the saved ones.
    pub snapshot: Snapshot,
    /// The memory file, which is at least as long as the guest's RAM.
    pub memory: File,
}
