//! The inflate and deflate queues, whose buffers are lists of frame numbers.

use std::time::Instant;

use ebb_memory::{Discarder, PAGE_SIZE};
use ebb_metrics::Skip;
use ebb_virtio::Chain;
use vm_memory::{Bytes, GuestMemoryMmap};

/// The most that is read of one request: 16,384 frames, or 64 times what Linux sends.
const MAX_BYTES: usize = 64 << 10;

/// Reads the device-readable buffers of a request, up to `limit` bytes. Returns `false` if that was
/// not all of it, or it was not all in RAM.
pub(crate) fn read_request(
    memory: &GuestMemoryMmap,
    chain: Chain<'_>,
    limit: usize,
    bytes: &mut Vec<u8>,
) -> bool {
    bytes.clear();
    let mut ended = false;
    for descriptor in chain.take(crate::device::MAX_DESCRIPTORS) {
        let (start, len) = (bytes.len(), descriptor.len() as usize);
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
        ended = !descriptor.has_next();
    }
    ended
}

/// What is done with a request. The vector is scratch space.
pub(crate) type Apply = fn(&mut Discarder, Chain<'_>, &mut Vec<u8>, Instant);

fn frames(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&frame| u32::from_le_bytes(frame))
}

pub(crate) fn inflate(
    discarder: &mut Discarder,
    chain: Chain<'_>,
    bytes: &mut Vec<u8>,
    now: Instant,
) {
    let ram = discarder.ram().clone();
    // Frames that cannot be read are not discarded, which harms nobody.
    read_request(ram.memory(), chain, MAX_BYTES, bytes);
    let mut outside = 0;
    let pages = frames(bytes).filter_map(|frame| {
        let page = ram.page(frame);
        outside += u64::from(page.is_none());
        page
    });
    discarder.inflate(pages, now);
    discarder.totals().lock().add_skipped(Skip::Invalid, outside * PAGE_SIZE);
}

pub(crate) fn deflate(
    discarder: &mut Discarder,
    chain: Chain<'_>,
    bytes: &mut Vec<u8>,
    now: Instant,
) {
    let ram = discarder.ram().clone();
    if read_request(ram.memory(), chain, MAX_BYTES, bytes) {
        discarder.deflate(frames(bytes).filter_map(|frame| ram.page(frame)), now);
    } else {
        // The guest is about to use pages that we cannot name, so no page is safe to discard.
        discarder.deflate_all(now);
    }
}
