//! What saving a pair of files and saving a folder have in common: temporary names, the lock, the
//! atomic replacement, and writing the memory file.

use std::ffi::OsString;
use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use ebb_files::{Checksum, Hasher, Lock};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;

use crate::format::Image;

/// A hidden name beside `path`, which ends in `suffix`.
pub fn beside(path: &Path, suffix: &str) -> anyhow::Result<PathBuf> {
    let name = path.file_name().with_context(|| format!("{path:?} does not end in a name"))?;
    Ok(path.with_file_name(OsString::from_iter([".".as_ref(), name, suffix.as_ref()])))
}

/// Where a file or a folder is written before it takes the name `path`.
pub fn partial(path: &Path) -> anyhow::Result<PathBuf> {
    beside(path, ".partial")
}

/// Keeps other saves away from `path` and from its partial name. The lock is a file of its own, since the swap
/// changes what each of those two names refers to.
pub fn lock(path: &Path) -> anyhow::Result<Lock> {
    let lock_path = beside(path, ".lock")?;
    Lock::try_take(&lock_path).map_err(|error| match error {
        TryLockError::WouldBlock => {
            anyhow!("another snapshot is being written to {path:?}; wait for that one")
        }
        TryLockError::Error(error) => anyhow!("cannot create {lock_path:?}: {error}"),
    })
}

/// Creates a file that only its owner can read.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
}

/// Gives `new` the name `path` in one step. What was there, if anything, takes the name of `new`. A file system that
/// cannot swap two names gives [`io::ErrorKind::Unsupported`].
pub fn exchange(new: &Path, path: &Path) -> io::Result<()> {
    match renameat_with(CWD, new, CWD, path, RenameFlags::EXCHANGE) {
        Err(_) if path.symlink_metadata().is_err() => std::fs::rename(new, path),
        Err(Errno::INVAL | Errno::NOSYS) => Err(io::ErrorKind::Unsupported.into()),
        outcome => Ok(outcome?),
    }
}

/// Refuses `file`, which was opened at the image's path, unless it is the file that the guest has
/// open. A snapshot would otherwise pair the guest's memory with an image that the guest never saw.
pub fn check_guest_uses(file: &File, image: &Image) -> anyhow::Result<()> {
    ensure!(
        image.fingerprint.is_of(file)?,
        "{:?} is no longer the file that the guest uses; put that back, or start the guest again",
        image.path
    );
    Ok(())
}

/// Writes the parts of a memory file, which must come in ascending order, and computes its checksum.
pub struct MemoryWriter<'a> {
    file: &'a File,
    hasher: Hasher,
    end: u64,
}

impl<'a> MemoryWriter<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file, hasher: Hasher::default(), end: 0 }
    }

    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, offset)?;
        self.hasher.add(offset, bytes);
        self.end = offset + bytes.len() as u64;
        Ok(())
    }

    pub fn finish(self) -> Checksum {
        self.hasher.finish(self.end)
    }
}
