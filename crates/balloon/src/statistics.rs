//! The statistics queue. The driver queues one buffer of statistics. The device keeps the buffer,
//! and adds it to the used ring to request an update.

use std::sync::atomic::Ordering::SeqCst;

use ebb_stats::{GuestStats, Tag};
use ebb_virtio::{Fault, Ring};
use vm_memory::GuestMemoryMmap;

use crate::Control;
use crate::protocol::read_request;

/// A record is a 16-bit tag and a 64-bit value, with no padding.
const RECORD_BYTES: usize = 10;
/// The most records that are read from one buffer. It leaves room for tags that do not exist yet.
const MAX_RECORDS: usize = 64;

/// Parses a buffer of records. Unknown tags and an incomplete last record are ignored.
fn parse(bytes: &[u8]) -> GuestStats {
    let mut stats = GuestStats::default();
    for &[low, high, value @ ..] in bytes.as_chunks::<RECORD_BYTES>().0 {
        if let Some(tag) = Tag::from_repr(u16::from_le_bytes([low, high])) {
            stats.set(tag, u64::from_le_bytes(value));
        }
    }
    stats
}

#[derive(Default)]
pub(crate) struct StatisticsQueue {
    /// The head of the descriptor chain that the device is keeping until it wants an update.
    pub held_buffer: Option<u16>,
}

impl StatisticsQueue {
    /// Reads new statistics if the driver has queued any, or else requests them if the VMM wants
    /// them. Returns whether more buffers may be waiting.
    pub fn serve(
        &mut self,
        ring: &mut Ring,
        memory: &GuestMemoryMmap,
        control: &Control,
        bytes: &mut Vec<u8>,
    ) -> Result<bool, Fault> {
        let chain = ring.pop(memory)?;
        let has_arrived = chain.is_some();
        let to_return = if let Some(chain) = chain {
            control.wants_statistics.store(false, SeqCst);
            let head = chain.head_index();
            read_request(memory, chain, MAX_RECORDS * RECORD_BYTES, bytes);
            control.publish_statistics(parse(bytes));
            // A driver should queue only one buffer. If it queues more, the newest is kept.
            self.held_buffer.replace(head)
        } else {
            self.held_buffer.take_if(|_| control.wants_statistics.swap(false, SeqCst))
        };
        if let Some(head) = to_return {
            ring.add_used(memory, head, 0)?;
            ring.signal_used_queue(memory);
        }
        Ok(has_arrived)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn known_tags_are_kept_and_the_last_of_a_repeated_one_wins() {
        let records = [(4u16, 1u64), (999, 2), (15, 3), (4, 4), (6, 5)];
        let bytes = records
            .map(|(tag, value)| [&tag.to_le_bytes()[..], &value.to_le_bytes()].concat())
            .concat();
        let stats = parse(&bytes[..bytes.len() - 1]);
        assert_eq!(
            (stats.free_bytes, stats.get(Tag::DirectReclaim), stats.available_bytes),
            (Some(4), Some(3), None)
        );
    }
}
