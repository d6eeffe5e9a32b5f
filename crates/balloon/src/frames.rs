//! The inflate and deflate queues, whose buffers are lists of frame numbers.

use std::time::Instant;

use ebb_memory::{Discarder, PAGE_SIZE, Skip};
use ebb_virtio::Chain;

use crate::protocol::read_request;

/// The most bytes that are read from one request. That is 16,384 page frame numbers, or 64 times
/// what Linux sends.
const MAX_BYTES: usize = 64 << 10;

/// The type of [`inflate`] and [`deflate`]. The vector is scratch space for the request's bytes.
pub(crate) type Handler = fn(&mut Discarder, Chain<'_>, &mut Vec<u8>, Instant);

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
    let mut pages_outside_ram = 0;
    let pages = frames(bytes).filter_map(|frame| {
        let page = ram.page(frame);
        pages_outside_ram += u64::from(page.is_none());
        page
    });
    discarder.inflate(pages, now);
    discarder.totals().lock().add_skipped(Skip::Invalid, pages_outside_ram * PAGE_SIZE);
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
