//! A request's buffers, checked against RAM.

use std::collections::VecDeque;

use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, VolatileSlice};

use crate::Chain;

/// The most buffers in one request, which is also the most entries in any queue.
pub const MAX_BUFFERS: u16 = 256;

/// Slices of guest RAM, read or written as one sequence of bytes however the driver has divided it.
#[derive(Default)]
pub struct Buffers<'m>(VecDeque<VolatileSlice<'m>>);

/// A request whose every buffer lies in the guest's memory.
pub struct Request<'m> {
    /// The device-readable buffers.
    pub readable: Buffers<'m>,
    /// The device-writable buffers.
    pub writable: Buffers<'m>,
}

impl<'m> Request<'m> {
    /// Validates a descriptor chain. Returns `None` if the chain does not end within
    /// [`MAX_BUFFERS`] descriptors, or if one of its buffers is not in RAM.
    pub fn new(memory: &'m GuestMemoryMmap, chain: Chain<'m>) -> Option<Self> {
        Self::with_readable(memory, memory, chain)
    }

    /// Like [`Self::new`], but the device-readable buffers may be anywhere in `readable`, which
    /// includes pmem. A guest that sends a file from a DAX mount gives addresses in pmem.
    pub fn with_readable(
        ram: &'m GuestMemoryMmap,
        readable: &'m GuestMemoryMmap,
        chain: Chain<'m>,
    ) -> Option<Self> {
        let mut request = Self { readable: Buffers::default(), writable: Buffers::default() };
        for descriptor in chain.take(MAX_BUFFERS.into()) {
            let (buffers, memory) = if descriptor.is_write_only() {
                (&mut request.writable, ram)
            } else {
                (&mut request.readable, readable)
            };
            if descriptor.len() > 0 {
                buffers.0.push_back(
                    memory.get_slice(descriptor.addr(), descriptor.len() as usize).ok()?,
                );
            }
            if !descriptor.has_next() {
                return Some(request);
            }
        }
        None
    }
}

impl<'m> From<VolatileSlice<'m>> for Buffers<'m> {
    fn from(slice: VolatileSlice<'m>) -> Self {
        Self([slice].into_iter().filter(|slice| !slice.is_empty()).collect())
    }
}

impl<'m> Buffers<'m> {
    /// The total length in bytes.
    pub fn len(&self) -> usize {
        self.0.iter().map(VolatileSlice::len).sum()
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The contiguous slices, in order. None of them is empty.
    pub fn slices(&self) -> impl Iterator<Item = &VolatileSlice<'m>> {
        self.0.iter()
    }

    /// Removes up to `count` bytes from the front, and returns them.
    pub fn split_off_front(&mut self, mut count: usize) -> Self {
        let mut front = Self::default();
        while count > 0
            && let Some(mut piece) = self.0.pop_front()
        {
            if let Ok((head, tail)) = piece.split_at(count)
                && !tail.is_empty()
            {
                self.0.push_front(tail);
                piece = head;
            }
            count -= piece.len();
            front.0.push_back(piece);
        }
        front
    }

    /// Copies `N` bytes from the front, and advances past them. Returns `None` if there were fewer.
    pub fn read<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        let front = self.split_off_front(N);
        let mut copied = 0;
        for piece in front.slices() {
            copied += piece.copy_to(&mut bytes[copied..]);
        }
        (copied == N).then_some(bytes)
    }

    /// Copies as much of `bytes` as fits to the front, and advances past it. Returns the number of
    /// bytes copied.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let mut copied = 0;
        for piece in self.split_off_front(bytes.len()).slices() {
            piece.copy_from(&bytes[copied..]);
            copied += piece.len();
        }
        copied
    }
}
