//! The inflate and deflate queues, whose buffers are lists of frame numbers.

use std::time::Instant;

use ebb_memory::{Discarder, PAGE_SIZE, Skip};
use ebb_virtio::Chain;

use crate::protocol::read_request;

/// The most that is read of one request: 16,384 frames, or 64 times what Linux sends.
const MAX_BYTES: usize = 64 << 10;

/// A handler for a request. The vector is scratch space.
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
    // Frame numbers that cannot be read are simply not discarded, which is safe.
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
        // The guest is about to reuse pages whose frame numbers we could not read, so no ballooned
        // page is safe to discard any more.
        discarder.deflate_all(now);
    }
}
