//! Reading and writing files straight from guest RAM.

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::Ordering;

use ebb_virtio::Buffers;
use vm_memory::{Bytes, VolatileSlice};

#[derive(Clone, Copy)]
pub enum Direction {
    ToGuest,
    FromGuest,
}

/// Makes one `preadv2` or `pwritev2` call. `offset` is `None` for a file that is not seekable.
pub fn transfer(
    file: impl AsFd,
    direction: Direction,
    buffers: &Buffers<'_>,
    offset: Option<u64>,
) -> io::Result<usize> {
    transfer_slices(file, direction, buffers.slices().copied(), offset)
}

/// Makes one `preadv2` or `pwritev2` call on slices that need not all be guest RAM.
pub fn transfer_slices<'m>(
    file: impl AsFd,
    direction: Direction,
    slices: impl Iterator<Item = VolatileSlice<'m>>,
    offset: Option<u64>,
) -> io::Result<usize> {
    let guards: Vec<_> = slices.map(|piece| piece.ptr_guard_mut()).collect();
    let vectors = guards
        .iter()
        .map(|piece| libc::iovec { iov_base: piece.as_ptr().cast(), iov_len: piece.len() });
    let vectors: Vec<_> = vectors.collect();
    let count = vectors.len().try_into().map_err(io::Error::other)?;
    let offset = offset.map_or(Ok(-1), i64::try_from).map_err(io::Error::other)?;
    let call = match direction {
        Direction::ToGuest => libc::preadv2,
        Direction::FromGuest => libc::pwritev2,
    };
    // SAFETY: each vector is a volatile slice, which is valid memory that no Rust reference is
    // using.
    let moved = unsafe { call(file.as_fd().as_raw_fd(), vectors.as_ptr(), count, offset, 0) };
    usize::try_from(moved).map_err(|_| io::Error::last_os_error())
}

/// Faults in each page of `slices` by reading from it. When the hugetlb pool is empty, a system
/// call fails with `EFAULT`, whereas this access raises `SIGBUS`, whose handler waits for a page.
/// See [`retry_bus_errors`](crate::retry_bus_errors).
pub fn fault_in<'m>(slices: impl Iterator<Item = VolatileSlice<'m>>) {
    for slice in slices {
        for offset in (0..slice.len()).step_by(4096).chain([slice.len() - 1]) {
            let _ = slice.load::<u8>(offset, Ordering::Relaxed);
        }
    }
}
