//! Randomised free lists.

use super::list::{End, List};
use super::map::Map;
use crate::Order;

/// Randomises the order in which large blocks are handed out, which spreads them evenly over a
/// direct-mapped memory-side cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shuffle {
    /// A freed block of this order or more goes to a random end of its list.
    pub order: Order,
    /// Random bits from the kernel's entropy source. The generator is not cryptographic.
    pub seed: u64,
}

pub(super) struct Shuffler {
    order: Order,
    random: fastrand::Rng,
}

impl Shuffler {
    pub const fn new(shuffle: Shuffle) -> Self {
        Self { order: shuffle.order, random: fastrand::Rng::with_seed(shuffle.seed) }
    }

    /// A random end for a block that is large enough to be shuffled.
    #[inline]
    pub fn random_end(&mut self, order: Order) -> Option<End> {
        (order >= self.order).then(|| if self.random.bool() { End::Head } else { End::Tail })
    }

    /// A Fisher-Yates shuffle of a list of blocks that each cover at least one pageblock.
    pub fn permute(&mut self, list: &mut List, map: &mut Map<'_>) {
        let mut left = 0;
        while let Some(frame) = list.peek(End::Head) {
            list.remove(map, frame);
            *map.scratch(left) = frame;
            left += 1;
        }
        while left > 0 {
            let drawn = self.random.usize(..left);
            left -= 1;
            let last = *map.scratch(left);
            let frame = core::mem::replace(map.scratch(drawn), last);
            list.push(map, frame, End::Tail);
        }
    }
}
