//! When to drop shared files from the host's page cache. The guest has a cache of its own, so the
//! host's copy only doubles the cost.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::nodes::NodeId;

/// The time from a file's use to its first pass, and between its passes.
const DELAY: Duration = Duration::from_secs(5);
/// A pass may be this much early, so that one wake-up serves many files.
const SLACK: Duration = Duration::from_secs(1);
/// The first pass over dirty pages only starts their writeback. The later ones drop them.
const PASSES_AFTER_WRITE: u8 = 4;
/// The host's readahead and large folios cache more than was asked for, so a range is widened by
/// this much at each end.
const MARGIN_BYTES: u64 = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    Read,
    Write,
}

struct Cached {
    bytes: Range<u64>,
    passes_left: u8,
}

/// One pass over a file.
pub struct Pass {
    pub node: NodeId,
    pub bytes: Range<u64>,
    /// Whether the file has now left the schedule.
    pub is_last: bool,
}

/// The files that the server has lately read or written. Without any, there is no timer.
#[derive(Default)]
pub struct Schedule {
    files: BTreeMap<NodeId, Cached>,
    /// The time of each file's next pass, earliest first.
    queue: VecDeque<(Instant, NodeId)>,
}

impl Schedule {
    pub fn len(&self) -> usize {
        self.files.len()
    }

    /// Records a use of a file, and returns whether the file is new to the schedule.
    pub fn add(&mut self, node: NodeId, bytes: Range<u64>, how: Use, now: Instant) -> bool {
        let bytes =
            bytes.start.saturating_sub(MARGIN_BYTES)..bytes.end.saturating_add(MARGIN_BYTES);
        let passes_left = if how == Use::Write { PASSES_AFTER_WRITE } else { 1 };
        if let Some(cached) = self.files.get_mut(&node) {
            cached.bytes = cached.bytes.start.min(bytes.start)..cached.bytes.end.max(bytes.end);
            cached.passes_left = cached.passes_left.max(passes_left);
            return false;
        }
        self.files.insert(node, Cached { bytes, passes_left });
        self.queue.push_back((now + DELAY, node));
        true
    }

    /// The next pass, if it is due.
    pub fn take_due(&mut self, now: Instant) -> Option<Pass> {
        let (_, node) = self.queue.pop_front_if(|(due, _)| *due <= now + SLACK)?;
        let cached = self.files.get_mut(&node)?;
        cached.passes_left -= 1;
        let pass = Pass { node, bytes: cached.bytes.clone(), is_last: cached.passes_left == 0 };
        if pass.is_last {
            self.files.remove(&node);
        } else {
            self.queue.push_back((now + DELAY, node));
        }
        Some(pass)
    }

    /// A last pass over the file that has waited longest, whether or not it is due.
    pub fn take_oldest(&mut self) -> Option<Pass> {
        let (_, node) = self.queue.pop_front()?;
        Some(Pass { node, bytes: self.files.remove(&node)?.bytes, is_last: true })
    }

    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        self.queue.front().map(|&(due, _)| if due <= now + SLACK { now } else { due })
    }
}
