//! Reading and copying a file without its holes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

/// The granularity at which holes and zeros are detected.
pub const BLOCK_BYTES: usize = 4096;
const CHUNK_BYTES: usize = 64 << 10;

/// Whether all of the bytes are zeros.
pub fn is_zero(bytes: &[u8]) -> bool {
    bytes.chunks(BLOCK_BYTES).all(|block| block == &[0; BLOCK_BYTES][..block.len()])
}

/// The size of a file or of a block device.
pub fn length(file: &File) -> io::Result<u64> {
    Ok(seek(file, SeekFrom::End(0))?)
}

/// Calls `take` with each chunk of the file's data and its offset, skipping holes. The offsets
/// ascend, and are multiples of [`BLOCK_BYTES`].
pub fn read_data(
    file: &File,
    mut take: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let length = length(file)?;
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut offset = 0;
    while offset < length {
        offset = match seek(file, SeekFrom::Data(offset)) {
            Ok(data) if data < length => data - data % BLOCK_BYTES as u64,
            Ok(_) | Err(Errno::NXIO) => break,
            // A block device has no holes to skip.
            Err(_) => offset,
        };
        let left = usize::try_from(length - offset).unwrap_or(usize::MAX);
        let chunk = &mut buffer[..left.min(CHUNK_BYTES)];
        file.read_exact_at(chunk, offset)?;
        take(offset, chunk)?;
        offset += chunk.len() as u64;
    }
    Ok(())
}

/// Copies a file, by reflink where the file system supports that. Otherwise holes and zeros are not
/// written. `to` must be empty.
pub fn copy(from: &File, to: &File) -> io::Result<()> {
    if ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    to.set_len(length(from)?)?;
    read_data(from, |offset, chunk| match is_zero(chunk) {
        true => Ok(()),
        false => to.write_all_at(chunk, offset),
    })
}
