//! Telling which file an image is, and whether it has been written to, without reading all of it.

use std::fs::{File, Metadata};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

/// The checksum of this many bytes covers the partition table, and the superblock of the usual file systems.
const HEAD_BYTES: u64 = 128 << 10;

/// An image's size and first bytes, which a copy shares, and the inode and times of the file itself.
/// Formats 1 and 2 store it, so its fields must not change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fingerprint {
    bytes: u64,
    head_crc32: u32,
    inode: u64,
    created: Option<SystemTime>,
    /// Seconds and nanoseconds. A block device has no such time.
    modified: Option<(i64, i64)>,
}

impl Fingerprint {
    /// Takes the fingerprint of a file, and moves the file's position.
    pub fn of(mut file: &File) -> io::Result<Self> {
        let bytes = file.seek(SeekFrom::End(0))?;
        let metadata = file.metadata()?;
        let mut head = vec![0; bytes.min(HEAD_BYTES).try_into().map_err(io::Error::other)?];
        file.read_exact_at(&mut head, 0)?;
        Ok(Self {
            bytes,
            head_crc32: crc32fast::hash(&head),
            inode: metadata.ino(),
            created: created(&metadata),
            modified: modified(&metadata),
        })
    }

    /// Whether the fingerprint was taken of `file` itself, and not of a copy.
    pub fn is_of(&self, file: &File) -> io::Result<bool> {
        let metadata = file.metadata()?;
        Ok(metadata.ino() == self.inode && created(&metadata) == self.created)
    }

    /// Whether the fingerprint was taken of `file` itself, and nothing has written to that since.
    pub fn is_of_unchanged(&self, file: &File) -> io::Result<bool> {
        Ok(self.is_of(file)? && modified(&file.metadata()?) == self.modified)
    }

    /// Whether `file` is that unchanged file, or starts as a copy of it would. This is all that can be checked
    /// for a snapshot that has no checksums.
    pub fn resembles(&self, file: &File) -> io::Result<bool> {
        let now = Self::of(file)?;
        let has_been_written = self.is_of(file)? && now.modified != self.modified;
        Ok(now.bytes == self.bytes && now.head_crc32 == self.head_crc32 && !has_been_written)
    }
}

fn created(metadata: &Metadata) -> Option<SystemTime> {
    metadata.created().ok().filter(|&time| time >= SystemTime::UNIX_EPOCH)
}

fn modified(metadata: &Metadata) -> Option<(i64, i64)> {
    metadata.is_file().then(|| (metadata.mtime(), metadata.mtime_nsec()))
}
