//! The checksum of a file's contents. Snapshots and the image cache store it, so its definition
//! must not change.

use std::fs::File;
use std::io;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_128;

use crate::sparse::{self, BLOCK_BYTES};

/// A 128-bit XXH3 hash of a file. It covers the offset and the bytes of each 4 KiB block that is
/// not all zeros, and then the file's length. Holes therefore cost no time, and a copy that has
/// filled the holes in has the same checksum.
///
/// The checksum detects damage. It is no defence against somebody who can write to the file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Checksum(pub(crate) [u8; 16]);

/// Computes a [`Checksum`] while a file is written.
#[derive(Default)]
pub struct Hasher(XxHash3_128);

impl Hasher {
    /// Adds the part of the file that starts at `offset`. Parts must come in ascending order. Each
    /// must start on a block boundary, and only the file's last part may end within a block.
    pub fn add(&mut self, offset: u64, bytes: &[u8]) {
        for (offset, block) in (offset..).step_by(BLOCK_BYTES).zip(bytes.chunks(BLOCK_BYTES)) {
            if !sparse::is_zero(block) {
                self.0.write(&offset.to_le_bytes());
                self.0.write(block);
            }
        }
    }

    /// Returns the checksum. `length` is the length of the whole file.
    pub fn finish(mut self, length: u64) -> Checksum {
        self.0.write(&length.to_le_bytes());
        Checksum(self.0.finish_128().to_le_bytes())
    }
}

impl Checksum {
    /// The form in which the checksum is stored outside JSON.
    pub fn to_bytes(self) -> [u8; 16] {
        self.0
    }

    /// The checksum of a file that holds `bytes`.
    pub fn of_bytes(bytes: &[u8]) -> Self {
        let mut hasher = Hasher::default();
        hasher.add(0, bytes);
        hasher.finish(bytes.len() as u64)
    }

    /// Computes the checksum by reading all of a file's data. `progress` is called with the size of
    /// each read, and can cancel the work by returning an error.
    pub fn of_file(
        file: &File,
        mut progress: impl FnMut(u64) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut hasher = Hasher::default();
        sparse::read_data(file, |offset, chunk| {
            hasher.add(offset, chunk);
            progress(chunk.len() as u64)
        })?;
        Ok(hasher.finish(sparse::length(file)?))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn holes_make_no_difference_but_every_byte_its_place_and_the_length_do() {
        let mut bytes = vec![0; 300_000];
        let file = tempfile::tempfile().unwrap();
        file.set_len(300_000).unwrap();
        for offset in [5000, 200_000, 299_999] {
            bytes[offset] = 7;
            file.write_all_at(&[7], offset as u64).unwrap();
        }
        let checksum = Checksum::of_file(&file, |_| Ok(())).unwrap();
        assert_eq!(checksum, Checksum::of_bytes(&bytes));

        let mut moved = bytes.clone();
        moved.swap(5000, 5000 + BLOCK_BYTES);
        assert_ne!(checksum, Checksum::of_bytes(&moved));
        assert_ne!(Checksum::of_bytes(&[0; 512]), Checksum::of_bytes(&[0; 1024]));
        bytes[100_000] = 1;
        assert_ne!(checksum, Checksum::of_bytes(&bytes));
    }

    #[test]
    fn the_stored_definition_is_unchanged() {
        let message = [&4096_u64.to_le_bytes()[..], b"ebb", &4099_u64.to_le_bytes()].concat();
        let checksum = Checksum::of_bytes(&[&[0; 4096][..], b"ebb"].concat());
        assert_eq!(checksum.0, XxHash3_128::oneshot(&message).to_le_bytes());
    }
}
