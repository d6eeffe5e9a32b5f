//! The files that ebb stores: snapshots, copies of disks, and the image cache.
//!
//! A file is written as an [`unnamed_file`], and [`link_into_place`] links it into place once it is
//! complete. Its [`Contents`] are recorded beside it, and a [`Verifier`] later tells whether the
//! file, or a copy of it, still has them.
//!
//! The crate also has the decompression that container images and kernels share: see
//! [`decompressed`].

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
pub use image_lock::{is_image_in_use, lock_base_image, lock_image};
pub use lock::Lock;
pub use sparse::{BLOCK_BYTES, copy, is_zero, read_data};
pub use unnamed::{
    TEMPORARY_SUFFIX, has_name, link_into_place, path_of_open, sync_folder_of, unnamed_file,
};
pub use verify::{Contents, Verifier};

/// The user's cache folder: `$EBB_CACHE_DIR`, or else `ebb` in `$XDG_CACHE_HOME` or in `~/.cache`.
/// The folder need not exist.
pub fn cache_folder() -> Option<PathBuf> {
    cache_folder_from_environment().or_else(|| Some(std::env::home_dir()?.join(".cache/ebb")))
}

/// Like [`cache_folder`], but without falling back on the user database for the home folder. That
/// lookup may open a socket, which a confined process must not do.
fn cache_folder_from_environment() -> Option<PathBuf> {
    let variable =
        |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    variable("EBB_CACHE_DIR")
        .or_else(|| Some(variable("XDG_CACHE_HOME")?.join("ebb")))
        .or_else(|| Some(variable("HOME")?.join(".cache/ebb")))
}
