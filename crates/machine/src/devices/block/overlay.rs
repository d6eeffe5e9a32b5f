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

#[cfg(test)]
mod tests {
    use std::fs;

    use vm_memory::VolatileSlice;

    use super::super::image::Image;
    use crate::config::Disk;

    const SECTOR: usize = 512;
    /// The last block is not whole.
    const SECTORS: usize = 1003;

    #[test]
    fn random_requests_give_what_a_copy_would_and_leave_the_base_as_it_is() {
        for seed in 0..20 {
            let mut random = fastrand::Rng::with_seed(seed);
            let folder = tempfile::tempdir().unwrap();
            let [base, own] = ["base", "own"].map(|name| folder.path().join(name));
            let mut model = vec![0; SECTORS * SECTOR];
            random.fill(&mut model[100_000..]);
            let original = model.clone();
            fs::write(&base, &original).unwrap();
            fs::File::create(&own).unwrap().set_len(model.len() as u64).unwrap();
            let disk = Disk { base: Some(base.clone()), ..Disk::new(&own) };
            let mut image = Image::open(&disk).unwrap();

            for _ in 0..100 {
                let start = random.usize(..SECTORS) * SECTOR;
                let end = (start + random.usize(..40) * SECTOR).min(model.len());
                let bytes = start as u64..end as u64;
                let expected = &mut model[start..end];
                let mut found = vec![0; expected.len()];
                let kind = random.u8(..4);
                match kind {
                    0 => {
                        random.fill(expected);
                        image
                            .write(VolatileSlice::from(&mut *expected).into(), bytes.start)
                            .unwrap();
                    }
                    1 => {
                        expected.fill(0);
                        image.write_zeroes(bytes.clone(), random.bool()).unwrap();
                    }
                    2 => image.discard(bytes.clone()).unwrap(),
                    _ => {}
                }
                image.read(VolatileSlice::from(&mut found[..]).into(), bytes.start).unwrap();
                // A discarded range may read as anything, but must then stay so.
                if kind == 2 {
                    expected.copy_from_slice(&found);
                }
                assert!(found == expected, "seed {seed}, bytes {bytes:?}");
            }
            image.flatten().unwrap();
            assert!(fs::read(&own).unwrap() == model, "seed {seed}");
            assert!(fs::read(&base).unwrap() == original, "seed {seed}");
        }
    }
}
