//! Holes in a mapped file that is on tmpfs.
//!
//! On tmpfs, even reading a hole through a mapping allocates a page, and raises `SIGBUS` if the
//! file system is full. So no hole may be left in a mapping when the guest starts.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{SeekFrom, fstatfs, seek};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

/// Whether the file is on tmpfs, and takes up less than `bytes` there.
pub(crate) fn stores_less_than(file: &File, bytes: u64) -> io::Result<bool> {
    Ok(fstatfs(file)?.f_type == libc::TMPFS_MAGIC && file.metadata()?.blocks() * 512 < bytes)
}

/// The holes within `bytes` of the file, in ascending order. This moves the file's position.
pub(crate) fn holes(file: &File, bytes: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let mut next = bytes.start;
    std::iter::from_fn(move || {
        let start = seek(file, SeekFrom::Hole(next)).ok().filter(|&start| start < bytes.end)?;
        next = seek(file, SeekFrom::Data(start)).unwrap_or(bytes.end).min(bytes.end);
        Some(start..next)
    })
}

/// Makes tmpfs allocate these holes, by prefaulting them for reading. This needs no write access,
/// and leaves the file's timestamps as they are.
pub(crate) fn allocate(file: &File, holes: &[Range<u64>]) -> io::Result<()> {
    let needed: u64 = holes.iter().map(|hole| hole.end - hole.start).sum();
    let full = || {
        let mib = needed.div_ceil(1 << 20);
        let message =
            format!("the tmpfs that it is on is full, and its holes need {mib} MiB there");
        io::Error::new(io::ErrorKind::StorageFull, message)
    };
    // Check for room first, because a failed attempt would use up all the room that is left. A
    // tmpfs that reports 0 blocks has no size limit.
    let space = fstatfs(file)?;
    if space.f_blocks > 0 && space.f_bavail * crate::PAGE_SIZE < needed {
        return Err(full());
    }
    for hole in holes {
        let length = usize::try_from(hole.end - hole.start).map_err(io::Error::other)?;
        // SAFETY: the mapping is new, nothing reads it, and it is gone when this block ends.
        let outcome = unsafe {
            let anywhere = std::ptr::null_mut();
            let start =
                mm::mmap(anywhere, length, ProtFlags::READ, MapFlags::SHARED, file, hole.start)?;
            let outcome = mm::madvise(start, length, Advice::LinuxPopulateRead);
            mm::munmap(start, length)?;
            outcome
        };
        match outcome {
            Err(Errno::FAULT) => return Err(full()),
            // `MADV_POPULATE_READ` needs Linux 5.14. On an older kernel the holes stay.
            Err(Errno::INVAL) => break,
            outcome => outcome?,
        }
    }
    Ok(())
}
