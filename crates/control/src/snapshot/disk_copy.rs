//! Copying a disk image: by reflink where the file system can, and otherwise without its holes and zeros.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, ioctl_ficlone, seek};
use rustix::io::Errno;

const CHUNK_BYTES: usize = 64 << 10;

/// `to` must be empty.
pub fn copy(from: &File, to: &File) -> io::Result<()> {
    if ioctl_ficlone(to, from).is_ok() {
        return Ok(());
    }
    let (length, mut offset, mut buffer) = (seek(from, SeekFrom::End(0))?, 0, vec![0; CHUNK_BYTES]);
    to.set_len(length)?;
    while offset < length {
        offset = match seek(from, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            // A block device has no holes to skip.
            found => found.unwrap_or(offset),
        };
        let chunk = &mut buffer
            [..usize::try_from(length - offset).map_or(CHUNK_BYTES, |left| left.min(CHUNK_BYTES))];
        from.read_exact_at(chunk, offset)?;
        if chunk.iter().fold(0, |bits, byte| bits | byte) != 0 {
            to.write_all_at(chunk, offset)?;
        }
        offset += chunk.len() as u64;
    }
    Ok(())
}
