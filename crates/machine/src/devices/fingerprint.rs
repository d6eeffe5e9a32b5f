//! Telling whether an image is as it was at a snapshot, without reading all of it.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

/// This covers the partition table, and the superblock of the usual file systems.
const HEAD_BYTES: u64 = 128 << 10;

/// An image's size and first bytes, which a copy shares, and the time of the last write to this very file.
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
    /// This moves the file's position.
    pub fn of(mut file: &File) -> io::Result<Self> {
        let (bytes, metadata) = (file.seek(SeekFrom::End(0))?, file.metadata()?);
        let mut head = vec![0; bytes.min(HEAD_BYTES).try_into().map_err(io::Error::other)?];
        file.read_exact_at(&mut head, 0)?;
        Ok(Self {
            bytes,
            head_crc32: crc32fast::hash(&head),
            inode: metadata.ino(),
            created: metadata.created().ok().filter(|&time| time >= SystemTime::UNIX_EPOCH),
            modified: metadata.is_file().then(|| (metadata.mtime(), metadata.mtime_nsec())),
        })
    }

    /// Whether it was taken of this very file.
    pub fn is_of(&self, file: &File) -> io::Result<bool> {
        Self::of(file).map(|now| (now.inode, now.created) == (self.inode, self.created))
    }

    /// Refuses `file`, which is at `path`, unless it is the same image or seems to be a copy of it.
    pub fn check(&self, file: &File, path: &Path) -> anyhow::Result<()> {
        let now = Self::of(file).with_context(|| format!("cannot read {path:?}"))?;
        let is_same_file = (now.inode, now.created) == (self.inode, self.created);
        ensure!(
            (now.bytes, now.head_crc32) == (self.bytes, self.head_crc32)
                && !(is_same_file && now.modified != self.modified),
            "the image {path:?} has changed since the snapshot; take a new snapshot, or put a copy of the image from that moment in its place"
        );
        Ok(())
    }
}
