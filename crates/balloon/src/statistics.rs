//! The statistics queue. The driver lends one buffer of figures, and the device hands it back
//! whenever it wants new ones.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use ebb_virtio::{Fault, Ring};
use vm_memory::GuestMemoryMmap;

use crate::Control;
use crate::frames::read_request;

const RECORD_BYTES: usize = 10;
/// Room for tags that do not exist yet.
const MAX_RECORDS: usize = 64;

/// A figure that a guest can give, numbered as on the wire. Amounts of memory are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the virtio specification defines each")]
pub enum Tag {
    SwapIn,
    SwapOut,
    MajorFaults,
    MinorFaults,
    FreeMemory,
    TotalMemory,
    AvailableMemory,
    DiskCaches,
    HugetlbAllocations,
    HugetlbFailures,
    OomKills,
    AllocationStalls,
    AsyncScan,
    DirectScan,
    AsyncReclaim,
    DirectReclaim,
}

/// What a guest said at one moment. None of it can be trusted.
#[derive(Clone, Copy, Debug)]
pub struct Statistics {
    values: [Option<u64>; 16],
    /// When it arrived.
    pub received: Instant,
}

impl Statistics {
    /// A figure, if the guest gave it.
    pub fn get(&self, tag: Tag) -> Option<u64> {
        self.values[tag as usize]
    }

    fn parse(bytes: &[u8], received: Instant) -> Self {
        let mut values = [None; 16];
        for &[low, high, value @ ..] in bytes.as_chunks::<RECORD_BYTES>().0 {
            if let Some(slot) = values.get_mut(usize::from(u16::from_le_bytes([low, high]))) {
                *slot = Some(u64::from_le_bytes(value));
            }
        }
        Self { values, received }
    }
}

#[derive(Default)]
pub(crate) struct StatisticsQueue {
    held: Option<u16>,
}

impl StatisticsQueue {
    /// Returns whether more may be waiting.
    pub fn serve(
        &mut self,
        ring: &mut Ring,
        memory: &GuestMemoryMmap,
        control: &Control,
        bytes: &mut Vec<u8>,
    ) -> Result<bool, Fault> {
        let chain = ring.pop(memory)?;
        let arrived = chain.is_some();
        let spent = if let Some(chain) = chain {
            control.wants_statistics.store(false, SeqCst);
            let head = chain.head_index();
            read_request(memory, chain, MAX_RECORDS * RECORD_BYTES, bytes);
            control.publish(Statistics::parse(bytes, Instant::now()));
            // A driver should lend only one buffer. If it lends more, the newest is kept.
            self.held.replace(head)
        } else {
            self.held.take_if(|_| control.wants_statistics.swap(false, SeqCst))
        };
        if let Some(head) = spent {
            ring.answer(memory, head, 0)?;
            ring.announce(memory);
        }
        Ok(arrived)
    }
}
