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
    /// What the device may read.
    pub readable: Buffers<'m>,
    /// What the device may write.
    pub writable: Buffers<'m>,
}

impl<'m> Request<'m> {
    /// `None` if the chain does not end within [`MAX_BUFFERS`], or a buffer is not in RAM.
    pub fn new(memory: &'m GuestMemoryMmap, chain: Chain<'m>) -> Option<Self> {
        Self::with_readable(memory, memory, chain)
    }

    /// Like [`Self::new`], but the buffers that the device only reads may be anywhere in `readable`. A guest
    /// that sends a file from a DAX mount points at pmem.
    pub fn with_readable(
        ram: &'m GuestMemoryMmap,
        readable: &'m GuestMemoryMmap,
        chain: Chain<'m>,
    ) -> Option<Self> {
        let mut request = Self { readable: Buffers::default(), writable: Buffers::default() };
        for descriptor in chain.take(MAX_BUFFERS.into()) {
            let (side, memory) = if descriptor.is_write_only() {
                (&mut request.writable, ram)
            } else {
                (&mut request.readable, readable)
            };
            if descriptor.len() > 0 {
                side.0.push_back(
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

impl<'m> Buffers<'m> {
    /// The total length in bytes.
    pub fn len(&self) -> usize {
        self.0.iter().map(VolatileSlice::len).sum()
    }

    /// Whether the length is 0.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The pieces, none of which is empty.
    pub fn slices(&self) -> impl Iterator<Item = &VolatileSlice<'m>> {
        self.0.iter()
    }

    /// Takes up to `count` bytes off the front.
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

    /// Takes `N` bytes off the front, if there are that many.
    pub fn read<const N: usize>(&mut self) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        let front = self.split_off_front(N);
        let copied =
            front.slices().fold(0, |copied, piece| copied + piece.copy_to(&mut bytes[copied..]));
        (copied == N).then_some(bytes)
    }

    /// Fills the front with as much of `bytes` as fits, takes that off, and returns how much it was.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.split_off_front(bytes.len()).slices().fold(0, |copied, piece| {
            piece.copy_from(&bytes[copied..]);
            copied + piece.len()
        })
    }
}
