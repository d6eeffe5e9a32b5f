//! Copy-on-write for a clone's disk, on a file system that has no reflinks.
//!
//! The clone's own file has the blocks that it has written, and the snapshot's has the rest. Which
//! block is where is known only in memory, since the clone's file is thrown away with it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use ebb_files::{BLOCK_BYTES, is_zero, read_data};

const BLOCK: u64 = BLOCK_BYTES as u64;

/// The base of a disk, and the blocks that no longer come from it.
pub struct Overlay {
    pub base: File,
    bytes: u64,
    /// A bit for each block that the clone's own file has. The host backs only the pages of this
    /// that have been written to.
    owned: Vec<u64>,
}

/// The index of the word that has a block's bit, and that bit.
fn place_of(block: u64) -> (usize, u64) {
    (usize::try_from(block / 64).unwrap_or(usize::MAX), 1 << (block % 64))
}

impl Overlay {
    pub fn new(base: File, bytes: u64) -> Self {
        Self { base, bytes, owned: vec![0; place_of(bytes / BLOCK).0 + 1] }
    }

    /// Whether the byte at `offset` is in the clone's own file.
    pub fn is_owned(&self, offset: u64) -> bool {
        let (word, bit) = place_of(offset / BLOCK);
        self.owned[word] & bit != 0
    }

    /// How many bytes from `offset`, up to `limit`, are in the same file as the first.
    pub fn run_length(&self, offset: u64, limit: usize) -> usize {
        let to_next_block = BLOCK_BYTES - usize::try_from(offset % BLOCK).unwrap_or(0);
        let mut starts = (to_next_block..limit).step_by(BLOCK_BYTES);
        starts
            .find(|&start| self.is_owned(offset + start as u64) != self.is_owned(offset))
            .unwrap_or(limit)
    }

    /// Copies to `own` the blocks that `bytes` covers only in part. Call this before changing them.
    pub fn copy_edges(&mut self, own: &File, bytes: &Range<u64>) -> io::Result<()> {
        for edge in [bytes.start, bytes.end] {
            if edge.is_multiple_of(BLOCK) || self.is_owned(edge) {
                continue;
            }
            let start = edge - edge % BLOCK;
            let mut block = [0; BLOCK_BYTES];
            let length = usize::try_from(self.bytes - start).unwrap_or(usize::MAX).min(BLOCK_BYTES);
            self.base.read_exact_at(&mut block[..length], start)?;
            own.write_all_at(&block[..length], start)?;
            self.take_over(&(start..start + BLOCK));
        }
        Ok(())
    }

    /// Records that the clone's own file has the whole blocks within `bytes`.
    pub fn take_over(&mut self, bytes: &Range<u64>) {
        for (word, bit) in (bytes.start.div_ceil(BLOCK)..bytes.end / BLOCK).map(place_of) {
            self.owned[word] |= bit;
        }
    }

    /// Copies to `own` all that still comes from the base, after which `own` is the whole disk.
    pub fn flatten(&self, own: &File) -> io::Result<()> {
        read_data(&self.base, |mut offset, mut chunk| {
            while let Some(run) = chunk
                .split_off(..self.run_length(offset, chunk.len()))
                .filter(|run| !run.is_empty())
            {
                if !self.is_owned(offset) && !is_zero(run) {
                    own.write_all_at(run, offset)?;
                }
                offset += run.len() as u64;
            }
            Ok(())
        })
    }
}
