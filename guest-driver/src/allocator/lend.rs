//! Lending blocks to the device, for a report or for the balloon, and taking them back.

use super::AllocError;
use super::buddy::{Buddy, MOVABLE, Origin, PINNED};
use super::list::{End, List};
use super::map::State;
use crate::{Block, Order};

/// Blocks in one report. Every device's reporting queue has at least this many entries.
pub(crate) const BATCH: usize = 32;

/// Blocks that are off the lists while the device works on them.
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

/// How much one reporting pass takes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scope {
    /// All that is unreported when it starts.
    Everything,
    /// A sixteenth of each list's free blocks, rounded up to whole batches.
    Sixteenth,
    /// This many pages, from the ends of the lists that allocations reach last.
    Surplus(u32),
}

/// What a pass may still take. It points at no block, so the lock can be dropped at any time.
pub(crate) struct Pass {
    blocks: [[u32; 2]; Order::COUNT],
    pages: u32,
    end: End,
}

/// The allocator's side of its dealings with the driver.
pub(super) struct Loans {
    pub reporting: u32,
    /// Pages in the balloon or on their way in or out.
    pub ballooned: u32,
    balloon: [List; Order::COUNT],
    deflates_on_oom: bool,
    /// The device ignored a reset, so what it has may never come back.
    device_lost: bool,
    /// The largest order that failed since the driver last looked.
    starved: Option<Order>,
    pub needs_poll: bool,
    pub activity: u64,
    pub retaken: u64,
    /// The fewest reportable pages since the driver last restarted this watch.
    surplus: u32,
}

impl Loans {
    pub const fn new() -> Self {
        Self {
            reporting: 0,
            ballooned: 0,
            balloon: [List::EMPTY; Order::COUNT],
            deflates_on_oom: false,
            device_lost: false,
            starved: None,
            needs_poll: false,
            activity: 0,
            retaken: 0,
            surplus: 0,
        }
    }

    #[inline]
    pub fn note_taken(&mut self, order: Order, was_reported: bool, reportable: u32) {
        self.activity += 1;
        self.retaken += if was_reported { order.pages().into() } else { 0 };
        self.surplus = self.surplus.min(reportable);
    }

    #[cold]
    pub fn shortage(&mut self, order: Order) -> AllocError {
        if self.reporting == 0 || self.device_lost {
            if !self.deflates_on_oom || self.ballooned == 0 {
                return AllocError::OutOfMemory;
            }
            self.starved = self.starved.max(Some(order));
            self.needs_poll = true;
        }
        AllocError::WouldBlock
    }
}

/// What the driver learns from one look at the allocator.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Signals {
    /// Whether there are unreported blocks, and enough free memory to start a pass.
    pub can_report: bool,
    /// Allocations and frees so far that took or made a block large enough to report. The small
    /// ones that a kernel never stops making do not count.
    pub activity: u64,
    /// Reported pages that allocations have taken so far.
    pub retaken: u64,
    /// Reportable pages that no allocation has needed since [`Buddy::watch_surplus`].
    pub surplus: u32,
}

impl Buddy<'_> {
    pub(crate) fn signals(&self) -> Signals {
        let batch = (BATCH as u64) << self.settings.reporting_order.0;
        let has_slack = u64::from(self.free) > u64::from(self.settings.watermark) + batch;
        Signals {
            can_report: self.reportable > 0 && has_slack,
            activity: self.loans.activity,
            retaken: self.loans.retaken,
            surplus: self.loans.surplus,
        }
    }

    pub(crate) fn watch_surplus(&mut self) {
        self.loans.surplus = self.reportable;
    }

    /// Answers [`Allocator::needs_poll`](crate::Allocator::needs_poll), and returns the largest
    /// order that an allocation is waiting for the balloon to give up.
    pub(crate) fn begin_poll(&mut self) -> Option<Order> {
        self.loans.needs_poll = false;
        self.loans.starved.take()
    }

    pub(crate) fn set_deflates_on_oom(&mut self, on: bool) {
        self.loans.deflates_on_oom = on;
    }

    pub(crate) fn set_device_lost(&mut self, lost: bool) {
        self.loans.device_lost = lost;
    }

    /// Gives up for good on the pages of a device that would not let go of them.
    pub(crate) fn write_off_loans(&mut self) {
        self.total -= self.loans.reporting + self.loans.ballooned;
        (self.loans.reporting, self.loans.ballooned) = (0, 0);
        self.loans.balloon = [List::EMPTY; Order::COUNT];
    }

    pub(crate) fn plan(&self, scope: Scope) -> Pass {
        let everything =
            Pass { blocks: [[u32::MAX; 2]; Order::COUNT], pages: self.reportable, end: End::Head };
        match scope {
            Scope::Everything => everything,
            Scope::Surplus(pages) => Pass { pages, end: End::Tail, ..everything },
            Scope::Sixteenth => {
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
    pub(crate) fn lend_for_report(&mut self, pass: &mut Pass) -> Option<Batch> {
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
                    batch.push(self.lend(Block::at(frame, order), order));
                    *budget -= 1;
                    pass.pages -= order.pages();
                }
            }
        }
        self.loans.reporting += batch.pages();
        (batch.len > 0).then_some(batch)
    }

    pub(crate) fn end_report(&mut self, batch: &Batch, answered: bool) {
        self.loans.reporting -= batch.pages();
        for &block in batch.blocks() {
            self.release(block, if answered { Origin::Reported } else { Origin::Returned });
        }
    }

    /// Up to `pages` for the balloon: whole pageblocks first, which the host can give up cheaply.
    pub(crate) fn lend_for_inflation(&mut self, mut pages: u32) -> Option<Batch> {
        let mut batch = Batch::default();
        for order in Order::PAGE.up_to(Order::PAGEBLOCK).rev() {
            while batch.has_room()
                && pages >= order.pages()
                && self.can_spare(order)
                && let Some(source) = self.pick(order, MOVABLE)
            {
                batch.push(self.lend(source, order));
                pages -= order.pages();
            }
        }
        self.loans.ballooned += batch.pages();
        (batch.len > 0).then_some(batch)
    }

    pub(crate) fn end_inflation(&mut self, batch: &Batch) {
        for block in batch.blocks() {
            self.loans.balloon[block.order.index()].push(&mut self.map, block.frame.0, End::Head);
        }
    }

    /// Up to `pages` out of the balloon, largest blocks first.
    pub(crate) fn lend_for_deflation(&mut self, mut pages: u32) -> Option<Batch> {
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
            // Every block is too large.
            let smallest =
                Order::PAGE.up_to(Order::PAGEBLOCK).find_map(|order| self.pop_ballooned(order))?;
            self.halve_ballooned(smallest);
        }
        None
    }

    fn halve_ballooned(&mut self, Block { frame, order }: Block) {
        if order == Order::PAGEBLOCK {
            let region = self.map.region(frame.0);
            region.prepare_split(frame.0);
            let pageblock = region.pageblock(frame.0);
            self.buckets.note_change(pageblock, frame.0);
            (pageblock.group, pageblock.used, pageblock.pinned) =
                (MOVABLE, 1 << order.0, 1 << order.0);
        }
        let half = Order(order.0 - 1);
        for frame in [frame.0, frame.0 + half.pages()] {
            let page = self.map.page(frame);
            (page.state, page.order) = (State::LENT, half.0);
            self.loans.balloon[half.index()].push(&mut self.map, frame, End::Head);
        }
    }

    pub(crate) fn end_deflation(&mut self, batch: &Batch) {
        self.loans.ballooned -= batch.pages();
        for &block in batch.blocks() {
            self.release(block, Origin::Returned);
        }
    }

    fn pop_ballooned(&mut self, order: Order) -> Option<Block> {
        let list = &mut self.loans.balloon[order.index()];
        let frame = list.peek(End::Head)?;
        list.remove(&mut self.map, frame);
        Some(Block::at(frame, order))
    }

    fn can_spare(&self, order: Order) -> bool {
        self.free.checked_sub(order.pages()).is_some_and(|left| left >= self.settings.watermark)
    }

    fn lend(&mut self, source: Block, order: Order) -> Block {
        let block = self.carve(source, order, MOVABLE);
        self.hold(block, State::LENT);
        block
    }
}
