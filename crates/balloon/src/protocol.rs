//! The feature bits and limits of virtio-balloon, and reading a request's buffers.

use ebb_virtio::Chain;
use vm_memory::{Bytes, GuestMemoryMmap};

/// The feature bits that the device can offer.
pub mod feature {
    /// The driver does not use a page until its deflation has been acknowledged.
    pub const MUST_TELL_HOST: u64 = 1 << 0;
    /// The statistics queue.
    pub const STATISTICS: u64 = 1 << 1;
    /// The driver deflates, whatever the target, when the guest runs out of memory.
    pub const DEFLATE_ON_OOM: u64 = 1 << 2;
    /// The driver reports the poison value that it fills free pages with.
    pub const PAGE_POISON: u64 = 1 << 4;
    /// The reporting queue.
    pub const REPORTING: u64 = 1 << 5;
}

pub(crate) const QUEUE_SIZE: u16 = 128;
/// The specification does not allow a descriptor chain to be longer than its queue.
pub(crate) const MAX_DESCRIPTORS: usize = QUEUE_SIZE as usize;

/// Reads the device-readable buffers of a request, up to `limit` bytes. Returns `false` if the
/// request is longer than that, is malformed, or lies partly outside RAM.
pub(crate) fn read_request(
    memory: &GuestMemoryMmap,
    chain: Chain<'_>,
    limit: usize,
    bytes: &mut Vec<u8>,
) -> bool {
    bytes.clear();
    let mut is_chain_complete = false;
    for descriptor in chain.take(MAX_DESCRIPTORS) {
        let start = bytes.len();
        let len = descriptor.len() as usize;
        bytes.resize(limit.min(start + len), 0);
        if descriptor.is_write_only()
            || memory.read_slice(&mut bytes[start..], descriptor.addr()).is_err()
        {
            bytes.truncate(start);
            return false;
        }
        if start + len > limit {
            return false;
        }
        is_chain_complete = !descriptor.has_next();
    }
    is_chain_complete
}
