//! Read-only files in the guest's physical address space.

use std::fs::File;
use std::io;
use std::sync::Arc;

use rustix::mm::{self, MapFlags, ProtFlags};
use vm_memory::{GuestAddress, GuestRegionMmap, MmapRegion};

use crate::{BLOCK_SIZE, tmpfs};

/// On tmpfs, this many of a file's largest holes are replaced with anonymous memory, and the others
/// are allocated. The number is limited because each replacement costs two VMAs.
const MAX_REPLACED_HOLES: usize = 512;

/// Maps the first `bytes` of `file` for reading, at this guest physical address. The mapping is
/// shared, so every guest that has the file uses the same pages of the host's page cache.
///
/// Linux needs a whole number of blocks, so zeros follow the file. They are anonymous memory,
/// because reading a mapped file past its end raises SIGBUS.
pub(crate) fn map(
    file: &File,
    bytes: u64,
    address: GuestAddress,
) -> io::Result<Arc<GuestRegionMmap>> {
    let length = |bytes: u64| usize::try_from(bytes).map_err(io::Error::other);
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let padded = length(bytes.next_multiple_of(BLOCK_SIZE))?;
    let region =
        MmapRegion::build(None, padded, libc::PROT_READ, flags).map_err(io::Error::other)?;
    let start = region.as_ptr().cast();
    let flags = MapFlags::SHARED | MapFlags::FIXED;
    // SAFETY: this replaces the start of a mapping that was just made, and that nothing has read.
    // `region` unmaps both parts when it is dropped.
    unsafe { mm::mmap(start, length(bytes)?, ProtFlags::READ, flags, file, 0) }?;
    if tmpfs::stores_less_than(file, bytes)? {
        let mut holes: Vec<_> = tmpfs::holes(file, 0..bytes).collect();
        holes.sort_by_key(|hole| hole.end - hole.start);
        let (small, large) = holes.split_at(holes.len().saturating_sub(MAX_REPLACED_HOLES));
        tmpfs::allocate(file, small)?;
        for hole in large {
            let start = region.as_ptr().wrapping_add(length(hole.start)?).cast();
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: the hole lies within the same mapping, which nothing has read.
            unsafe {
                mm::mmap_anonymous(start, length(hole.end - hole.start)?, ProtFlags::READ, flags)
            }?;
        }
    }
    GuestRegionMmap::new(region, address)
        .map(Arc::new)
        .ok_or_else(|| io::ErrorKind::InvalidInput.into())
}
