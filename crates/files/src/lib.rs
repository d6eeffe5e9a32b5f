//! The files that ebb stores: snapshots, copies of disks, and the image cache.
//!
//! A file is written as an [`unnamed_file`], and [`give_name`] makes it visible once it is whole. Its [`Contents`]
//! are recorded beside it, and a [`Verifier`] later tells whether the file, or a copy of it, still has them.

#![deny(unsafe_code)]

mod checksum;
mod compression;
mod image_lock;
mod lock;
mod sparse;
mod table;
mod unnamed;
mod verify;

use std::path::PathBuf;

pub use checksum::{Checksum, Hasher};
pub use compression::{Compression, DecoderLimits, MemberDecoder, decompressed};
pub use image_lock::{is_image_in_use, lock_image};
pub use lock::Lock;
pub use sparse::{BLOCK_BYTES, copy, is_zero};
pub use unnamed::{TEMPORARY_SUFFIX, give_name, has_name, sync_folder_of, unnamed_file};
pub use verify::{Contents, Verifier};

/// `$EBB_CACHE_DIR`, else `ebb` in `$XDG_CACHE_HOME` or in `~/.cache`. It need not exist.
pub fn cache_folder() -> Option<PathBuf> {
    cache_folder_from_environment().or_else(|| Some(std::env::home_dir()?.join(".cache/ebb")))
}

/// This does not ask the user database for the home folder, which can take a socket.
fn cache_folder_from_environment() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("EBB_CACHE_DIR")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("ebb")))
        .or_else(|| Some(variable("HOME")?.join(".cache/ebb")))
}
