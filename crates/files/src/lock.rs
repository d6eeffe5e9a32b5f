//! A lock file that exists only while it is held.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;

use crate::has_name;

/// A locked file, which is removed on drop. One that a killed process has left is free to take.
pub struct Lock {
    path: PathBuf,
    file: File,
}

impl Lock {
    /// Fails with [`TryLockError::WouldBlock`] if the lock is held.
    pub fn try_take(path: &Path) -> Result<Self, TryLockError> {
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false).mode(0o600);
        options.custom_flags(OFlags::NOFOLLOW.bits().cast_signed());
        loop {
            let file = options.open(path).map_err(TryLockError::Error)?;
            file.try_lock()?;
            // If the last holder has removed this file meanwhile, others may be locking a new one.
            if has_name(&file, path).map_err(TryLockError::Error)? {
                return Ok(Self { path: path.into(), file });
            }
        }
    }

    /// The locked file, in which its holder can leave a note for those who are waiting with it open.
    pub fn file(&self) -> &File {
        &self.file
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
