//! A lock file that exists only while it is held.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::has_name;

/// An exclusive lock on a file, which is removed on drop. A lock file that a killed process has
/// left behind is not locked, so the next caller takes it over.
pub struct Lock {
    path: PathBuf,
    file: File,
}

impl Lock {
    /// Creates and locks the file at `path`. Fails with [`TryLockError::WouldBlock`] if the lock is
    /// held.
    pub fn try_take(path: &Path) -> Result<Self, TryLockError> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        options.custom_flags(OFlags::NOFOLLOW.bits().cast_signed());
        loop {
            let file = options.open(path).map_err(TryLockError::Error)?;
            file.try_lock()?;
            // The previous holder may have unlinked the file since it was opened. A lock on it
            // would then exclude nobody, so start again with a new file.
            if has_name(&file, path).map_err(TryLockError::Error)? {
                return Ok(Self { path: path.into(), file });
            }
        }
    }

    /// The locked file. The holder can write to it to tell something to waiters that have it open.
    pub fn file(&self) -> &File {
        &self.file
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
