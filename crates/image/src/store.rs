//! The file to which an image's data is appended as it is read. Each file's data starts on a block
//! boundary. The `erofs` module later makes this same file the image.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;

use anyhow::{bail, ensure};
use ebb_files::{BLOCK_BYTES, is_zero};
use ebb_units::Size;
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use crate::errors::{CacheWriteError, TRUNCATED, too_large};

pub const BLOCK: u64 = 4096;
const CHUNK_BYTES: usize = 256 << 10;

/// Where one file's data is in the store.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    pub start: u64,
    pub bytes: u64,
}

/// A part of a file that is not a hole.
pub struct Segment {
    pub offset: u64,
    pub bytes: u64,
}

pub struct Store {
    pub file: File,
    /// The first free byte, which starts a block. Block 0 is left for the superblock.
    pub end: u64,
    limit: Size,
    buffer: Vec<u8>,
}

impl Store {
    pub fn new(file: File, limit: Size) -> Self {
        Self { file, end: BLOCK, limit, buffer: vec![0; CHUNK_BYTES] }
    }

    /// Adds a file of `bytes`. Blocks of zeros become holes.
    pub fn add(&mut self, data: impl Read, bytes: u64) -> anyhow::Result<Extent> {
        self.add_sparse(data, bytes, &[Segment { offset: 0, bytes }])
    }

    /// Adds a sparse file of `bytes`. `data` holds only its `segments`, which must be within the
    /// file.
    pub fn add_sparse(
        &mut self,
        mut data: impl Read,
        bytes: u64,
        segments: &[Segment],
    ) -> anyhow::Result<Extent> {
        ensure!(bytes <= self.limit.0.saturating_sub(self.end), too_large(self.limit));
        let start = self.end;
        for segment in segments {
            for done in (0..segment.bytes).step_by(CHUNK_BYTES) {
                let chunk = &mut self.buffer[..chunk_length(segment.bytes - done)];
                match data.read_exact(chunk) {
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                        bail!(TRUNCATED)
                    }
                    outcome => outcome?,
                }
                for run in runs(chunk, start + segment.offset + done).filter(|run| !run.is_zeros) {
                    self.file.write_all_at(run.bytes, run.position).map_err(CacheWriteError)?;
                }
            }
        }
        self.end += bytes.next_multiple_of(BLOCK);
        Ok(Extent { start, bytes })
    }

    /// Makes the file as long as its contents, which may end in a hole.
    pub fn seal(&self) -> Result<(), CacheWriteError> {
        self.file.set_len(self.end).map_err(CacheWriteError)
    }

    /// Returns a reader of an extent. The store must have been [sealed](Self::seal).
    pub fn reader(&self, extent: Extent) -> impl Read {
        ExtentReader(&self.file, extent)
    }

    /// Moves the `live` extents down over the gaps that replaced and deleted files have left, and
    /// updates them. Holes stay holes.
    pub fn compact(&mut self, mut live: Vec<&mut Extent>) -> Result<(), CacheWriteError> {
        self.seal()?;
        live.sort_by_key(|extent| extent.start);
        self.end = BLOCK;
        for extent in live {
            let length = extent.bytes.next_multiple_of(BLOCK);
            if extent.start != self.end {
                for offset in (0..length).step_by(CHUNK_BYTES) {
                    let chunk = &mut self.buffer[..chunk_length(length - offset)];
                    read_chunk(&self.file, chunk, extent.start + offset)
                        .map_err(CacheWriteError)?;
                    for run in runs(chunk, self.end + offset) {
                        run.overwrite(&self.file).map_err(CacheWriteError)?;
                    }
                }
            }
            extent.start = self.end;
            self.end += length;
        }
        // Looking for holes has moved the file's offset, which a conversion must leave at the
        // start.
        (&self.file).rewind().map_err(CacheWriteError)?;
        self.seal()
    }
}

/// Fills `chunk` from `position`. A hole is not read, because that would fill the host's page cache
/// with zeros.
fn read_chunk(file: &File, chunk: &mut [u8], position: u64) -> io::Result<()> {
    let is_hole = match seek(file, SeekFrom::Data(position)) {
        Ok(data) => data >= position + chunk.len() as u64,
        Err(error) => error == Errno::NXIO,
    };
    if is_hole {
        chunk.fill(0);
        return Ok(());
    }
    file.read_exact_at(chunk, position)
}

/// Neighbouring blocks that are all zeros, or that all have data.
struct Run<'a> {
    /// The offset in the store that the blocks are written to.
    position: u64,
    bytes: &'a [u8],
    is_zeros: bool,
}

impl Run<'_> {
    /// Writes the run over old data. Zeros become a hole, unless the file system cannot punch
    /// holes.
    fn overwrite(&self, file: &File) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if self.is_zeros && fallocate(file, punch, self.position, self.bytes.len() as u64).is_ok() {
            return Ok(());
        }
        file.write_all_at(self.bytes, self.position)
    }
}

/// Splits a chunk that will be written at `position` into runs.
fn runs(mut chunk: &[u8], mut position: u64) -> impl Iterator<Item = Run<'_>> {
    std::iter::from_fn(move || {
        let mut blocks = chunk.chunks(BLOCK_BYTES);
        let first = is_zero(blocks.next()?);
        let count = 1 + blocks.take_while(|block| is_zero(block) == first).count();
        let bytes = chunk.split_off(..chunk.len().min(count * BLOCK_BYTES))?;
        let run = Run { position, bytes, is_zeros: first };
        position += bytes.len() as u64;
        Some(run)
    })
}

fn chunk_length(left: u64) -> usize {
    usize::try_from(left).map_or(CHUNK_BYTES, |left| left.min(CHUNK_BYTES))
}

struct ExtentReader<'a>(&'a File, Extent);

impl Read for ExtentReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(file, left) = self;
        let length = buffer.len().min(chunk_length(left.bytes));
        let count = file.read_at(&mut buffer[..length], left.start)?;
        *left = Extent { start: left.start + count as u64, bytes: left.bytes - count as u64 };
        Ok(count)
    }
}
