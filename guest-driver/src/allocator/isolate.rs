//! Isolating free blocks for a report or for the balloon, and putting them back.

use super::buddy::{Buddy, MOVABLE, Origin, PINNED};
use super::list::{End, List};
use super::map::State;
use crate::{Block, Order};

/// Blocks in one report. Every device's reporting queue has at least this many entries.
pub(crate) const BATCH: usize = 32;

/// Blocks that are isolated from the free lists while the device processes them.
#[derive(Default)]
pub(crate) struct Batch {
    blocks: [Block; BATCH],
    len: usize,
}

impl Batch {
    pub fn blocks(&self) -> &[Block] {
        &self.blocks[..self.len]
    }

    pub fn pages(&self) -> u32 {
        self.blocks().iter().map(|block| block.order.pages()).sum()
    }

    fn has_room(&self) -> bool {
        self.len < BATCH
    }

    fn push(&mut self, block: Block) {
        self.blocks[self.len] = block;
        self.len += 1;
    }
}

/// How much memory one reporting pass covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// Every block that is unreported when the pass starts.
    Everything,
    /// A sixteenth of each list's free blocks, rounded up to whole batches.
    Sixteenth,
    /// This many pages, from the tails of the free lists, which allocations reach last.
    Surplus(u32),
}

/// The remaining budget of a pass. It refers to no block, so the lock can be dropped at any time.
pub(crate) struct Pass {
    /// How many more blocks may be taken from each free list, by order and group.
    blocks: [[u32; 2]; Order::COUNT],
    /// How many more pages may be taken in all.
    pages: u32,
    /// The end of the free lists that blocks are taken from.
    end: End,
}

/// A snapshot of the allocator's state, from which the driver decides when to report.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Signals {
    /// Whether there are unreported blocks, and enough free memory to start a pass.
    pub can_report: bool,
    /// The number of allocations and frees so far that consumed or produced a block large enough to
    /// report. Smaller ones do not count, because a kernel makes them all the time.
    pub activity: u64,
    /// The number of reported pages that have been allocated again so far.
    pub reused: u64,
    /// Reportable pages that no allocation has needed since [`Buddy::reset_surplus`].
    pub surplus: u32,
}

impl Buddy<'_> {
    pub(crate) fn signals(&self) -> Signals {
        let batch = (BATCH as u64) << self.settings.reporting_order.0;
        let above_watermark = u64::from(self.free) > u64::from(self.settings.watermark) + batch;
        Signals {
            can_report: self.reportable > 0 && above_watermark,
            activity: self.balloon_state.activity,
            reused: self.balloon_state.reused,
            surplus: self.balloon_state.surplus,
        }
    }

    pub(crate) fn reset_surplus(&mut self) {
        self.balloon_state.surplus = self.reportable;
    }

    /// Clears [`Allocator::needs_poll`](crate::Allocator::needs_poll), and returns the largest
    /// order of an allocation that is waiting for the balloon to deflate.
    pub(crate) fn begin_poll(&mut self) -> Option<Order> {
        self.balloon_state.needs_poll = false;
        self.balloon_state.oom_order.take()
    }

    pub(crate) fn set_deflates_on_oom(&mut self, on: bool) {
        self.balloon_state.deflates_on_oom = on;
    }

    pub(crate) fn set_device_lost(&mut self, lost: bool) {
        self.balloon_state.device_lost = lost;
    }

    /// Permanently removes the pages held by a device that ignored a reset.
    pub(crate) fn leak_isolated_pages(&mut self) {
        self.total -= self.balloon_state.reporting + self.balloon_state.ballooned;
        self.balloon_state.reporting = 0;
        self.balloon_state.ballooned = 0;
        self.balloon_state.balloon = [List::EMPTY; Order::COUNT];
    }

    /// Starts a reporting pass, by working out its budget.
    pub(crate) fn plan(&self, scope: Scope) -> Pass {
        let everything =
            Pass { blocks: [[u32::MAX; 2]; Order::COUNT], pages: self.reportable, end: End::Head };
        match scope {
            Scope::Everything => everything,
            Scope::Surplus(pages) => Pass { pages, end: End::Tail, ..everything },
            Scope::Sixteenth => {
                // This is `BATCH`, a power of two, as a `u32` without a cast.
                let batch = const { 1 << BATCH.ilog2() };
                let blocks = self.lists.map(|groups| {
                    groups.map(|list| {
                        (list.unreported.len() + list.reported.len()).div_ceil(16 * batch) * batch
                    })
                });
                Pass { blocks, pages: u32::MAX, end: End::Head }
            }
        }
    }

    /// The next batch of a pass, or `None` when the pass is over.
    pub(crate) fn isolate_for_report(&mut self, pass: &mut Pass) -> Option<Batch> {
        let mut batch = Batch::default();
        for order in self.settings.reporting_order.up_to(Order::MAX) {
            for group in [PINNED, MOVABLE] {
                let budget = &mut pass.blocks[order.index()][usize::from(group)];
                while batch.has_room()
                    && *budget > 0
                    && pass.pages >= order.pages()
                    && self.can_spare(order)
                    && let Some(frame) =
                        self.lists[order.index()][usize::from(group)].unreported.peek(pass.end)
                {
                    batch.push(self.isolate(Block::at(frame, order), order));
                    *budget -= 1;
                    pass.pages -= order.pages();
                }
            }
        }
        self.balloon_state.reporting += batch.pages();
        (batch.len > 0).then_some(batch)
    }

    /// Returns a batch to the free lists. It is marked as reported only if the device `completed`
    /// the request.
    pub(crate) fn end_report(&mut self, batch: &Batch, completed: bool) {
        self.balloon_state.reporting -= batch.pages();
        for &block in batch.blocks() {
            self.release(block, if completed { Origin::Reported } else { Origin::Returned });
        }
    }

    /// Isolates up to `pages` for the balloon. Whole pageblocks go first, since the host can
    /// discard those cheaply.
    pub(crate) fn isolate_for_inflation(&mut self, mut pages: u32) -> Option<Batch> {
        let mut batch = Batch::default();
        for order in Order::PAGE.up_to(Order::PAGEBLOCK).rev() {
            while batch.has_room()
                && pages >= order.pages()
                && self.can_spare(order)
                && let Some(source) = self.pick(order, MOVABLE)
            {
                batch.push(self.isolate(source, order));
                pages -= order.pages();
            }
        }
        self.balloon_state.ballooned += batch.pages();
        (batch.len > 0).then_some(batch)
    }

    /// Records that the device has acknowledged the inflation of a batch.
    pub(crate) fn end_inflation(&mut self, batch: &Batch) {
        for block in batch.blocks() {
            self.balloon_state.balloon[block.order.index()].push(
                &mut self.map,
                block.frame.0,
                End::Head,
            );
        }
    }

    /// Picks up to `pages` to deflate, largest blocks first.
    pub(crate) fn take_for_deflation(&mut self, mut pages: u32) -> Option<Batch> {
        let mut batch = Batch::default();
        while pages > 0 {
            for order in Order::PAGE.up_to(Order::PAGEBLOCK).rev() {
                while batch.has_room()
                    && pages >= order.pages()
                    && let Some(block) = self.pop_ballooned(order)
                {
                    batch.push(block);
                    pages -= order.pages();
                }
            }
            if batch.len > 0 {
                return Some(batch);
            }
            // Every ballooned block is larger than `pages`, so split the smallest.
            let smallest =
                Order::PAGE.up_to(Order::PAGEBLOCK).find_map(|order| self.pop_ballooned(order))?;
            self.split_ballooned(smallest);
        }
        None
    }

    /// Splits a block that was taken off the balloon's lists, and puts both halves back on them.
    fn split_ballooned(&mut self, Block { frame, order }: Block) {
        if order == Order::PAGEBLOCK {
            let region = self.map.region(frame.0);
            region.prepare_split(frame.0);
            let pageblock = region.pageblock(frame.0);
            self.buckets.mark_dirty(pageblock, frame.0);
            pageblock.group = MOVABLE;
            pageblock.used = 1 << order.0;
            pageblock.pinned = 1 << order.0;
        }
        let half = Order(order.0 - 1);
        for frame in [frame.0, frame.0 + half.pages()] {
            let page = self.map.page(frame);
            page.state = State::ISOLATED;
            page.order = half.0;
            self.balloon_state.balloon[half.index()].push(&mut self.map, frame, End::Head);
        }
    }

    /// Returns a deflated batch to the free lists.
    pub(crate) fn end_deflation(&mut self, batch: &Batch) {
        self.balloon_state.ballooned -= batch.pages();
        for &block in batch.blocks() {
            self.release(block, Origin::Returned);
        }
    }

    fn pop_ballooned(&mut self, order: Order) -> Option<Block> {
        let list = &mut self.balloon_state.balloon[order.index()];
        let frame = list.peek(End::Head)?;
        list.remove(&mut self.map, frame);
        Some(Block::at(frame, order))
    }

    /// Whether free memory stays at or above the watermark without a block of this order.
    fn can_spare(&self, order: Order) -> bool {
        self.free.checked_sub(order.pages()).is_some_and(|left| left >= self.settings.watermark)
    }

    fn isolate(&mut self, source: Block, order: Order) -> Block {
        let block = self.split_off(source, order, MOVABLE);
        self.mark_used(block, State::ISOLATED);
        block
    }
}
