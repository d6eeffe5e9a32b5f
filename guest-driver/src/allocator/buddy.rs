//! The buddy lists: splitting, merging and grouping by pageblock.

use core::ops::Range;

use super::compact::Buckets;
use super::lend::Loans;
use super::list::{End, Links, List};
use super::map::{Map, PAGEBLOCK_PAGES, State};
use super::shuffle::Shuffler;
use super::{AllocError, FreeError, RegionError, Settings, Usage};
use crate::{Block, Frame, Order};

/// Pieces of a split pageblock are listed by the group that it serves. Whole pageblocks serve
/// anyone, and are listed under `PINNED`.
pub(super) const PINNED: u8 = 0;
pub(super) const MOVABLE: u8 = 1;

/// The free blocks of one order and group. Together the two lists are one queue with the reported
/// blocks at its tail, so a reporting pass never has to step over those.
#[derive(Clone, Copy)]
pub(super) struct FreeList {
    pub unreported: List,
    pub reported: List,
}

impl FreeList {
    #[inline]
    fn first(&self) -> Option<u32> {
        self.unreported.peek(End::Head).or(self.reported.peek(End::Head))
    }

    #[inline]
    fn of(&mut self, state: State) -> &mut List {
        if state == State::REPORTED { &mut self.reported } else { &mut self.unreported }
    }
}

/// Why a block is going onto a free list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    Freed,
    /// New memory, or a block back from the device that the host may still be backing.
    Returned,
    Reported,
}

pub(crate) struct Buddy<'m> {
    pub(super) settings: Settings,
    pub(super) map: Map<'m>,
    pub(super) lists: [[FreeList; 2]; Order::COUNT],
    pub(super) buckets: Buckets,
    pub(super) loans: Loans,
    shuffler: Option<Shuffler>,
    pub(super) total: u32,
    pub(super) free: u32,
    pub(super) reported: u32,
    /// Free pages in unreported blocks that are large enough to report.
    pub(super) reportable: u32,
}

impl<'m> Buddy<'m> {
    pub(super) const fn new(settings: Settings) -> Self {
        let empty = FreeList { unreported: List::EMPTY, reported: List::EMPTY };
        Self {
            settings,
            map: Map::new(),
            lists: [[empty; 2]; Order::COUNT],
            buckets: Buckets::new(),
            loans: Loans::new(),
            shuffler: match settings.shuffle {
                Some(shuffle) => Some(Shuffler::new(shuffle)),
                None => None,
            },
            total: 0,
            free: 0,
            reported: 0,
            reportable: 0,
        }
    }

    pub(super) fn add_region(
        &mut self,
        frames: Range<Frame>,
        metadata: &'m mut [u8],
    ) -> Result<(), RegionError> {
        let (mut next, end) = (frames.start.0, frames.end.0);
        self.map.add(frames, metadata)?;
        self.total += end - next;

        // A pageblock that the region cuts can never be reported whole. Counting its missing pages
        // as pinned keeps compaction away, and its group makes it the first home of pinned pages.
        let region = self.map.region(next);
        for edge in [next, end - 1] {
            let present = region.pageblock_frames(edge);
            let missing = small(PAGEBLOCK_PAGES - (present.end - present.start));
            if missing > 0 {
                region.prepare_split(edge);
                let pageblock = region.pageblock(edge);
                (pageblock.used, pageblock.pinned) = (missing, missing);
            }
        }

        while next < end {
            let fits =
                |order: &Order| next.is_multiple_of(order.pages()) && order.pages() <= end - next;
            let order = Order::PAGE.up_to(Order::MAX).rfind(fits).unwrap_or(Order::PAGE);
            self.link(Block::at(next, order), PINNED, State::FREE, End::Tail);
            next += order.pages();
        }
        if let Some(shuffler) = &mut self.shuffler {
            let largest = &mut self.lists[Order::MAX.index()][usize::from(PINNED)];
            shuffler.permute(&mut largest.unreported, &mut self.map);
        }
        self.loans.needs_poll = true;
        Ok(())
    }

    #[inline]
    pub(super) fn allocate(&mut self, order: Order, usage: Usage) -> Result<Block, AllocError> {
        let group = if usage == Usage::Pinned { PINNED } else { MOVABLE };
        let Some(source) = self.pick(order, group) else {
            return Err(self.loans.shortage(order));
        };
        if self.map.page(source.frame.0).state == State::REPORTED {
            self.loans.retaken += u64::from(source.order.pages());
        }
        let block = self.carve(source, order, group);
        self.occupy(block, usage);
        self.loans.note_allocation(self.reportable);
        Ok(block)
    }

    #[inline]
    pub(super) fn free(&mut self, block: Block) -> Result<(), FreeError> {
        let frame = block.frame;
        let region = self.map.find(frame.0).ok_or(FreeError::OutsideMemory(frame))?;
        let page = region.inspect(frame.0);
        if ![State::PINNED, State::MOVABLE, State::MOVING].contains(&page.state) {
            return Err(FreeError::NotAllocated(frame));
        }
        let allocated = Order(page.order);
        if allocated != block.order {
            return Err(FreeError::WrongOrder { frame, allocated, given: block.order });
        }
        if page.state == State::MOVING {
            region.page(frame.0).state = State::FREED_WHILE_MOVING;
        } else {
            self.release(block, Origin::Freed);
        }
        self.loans.activity += 1;
        Ok(())
    }

    /// Chooses the free block that an allocation will be cut from.
    #[inline]
    pub(super) fn pick(&mut self, order: Order, group: u8) -> Option<Block> {
        let first = |buddy: &Self, order: Order, group| {
            let frame = buddy.lists[order.index()][list_index(order, group)].first()?;
            Some(Block::at(frame, order))
        };
        let mut orders = order.up_to(Order::MAX);
        if let Some(own) = order.up_to(Order::MAX).find_map(|order| first(self, order, group)) {
            return Some(own);
        }
        if group == MOVABLE {
            // A movable page can leave again, so it takes the smallest gap and claims nothing.
            return orders.find_map(|order| first(self, order, PINNED));
        }
        // A pinned page spoils its pageblock. Claim a roomy one, so that the next ones follow it.
        let block = orders.rev().find_map(|order| first(self, order, MOVABLE))?;
        self.claim_for_pinned(block.frame.0);
        Some(block)
    }

    fn claim_for_pinned(&mut self, frame: u32) {
        let mut frames = self.map.region(frame).pageblock_frames(frame);
        while let Some(piece) = self.map.first_block(frames.clone(), |_, state| state.is_free()) {
            let state = self.unlink(piece, MOVABLE);
            self.link(piece, PINNED, state, End::Head);
            frames.start = piece.frame.0 + piece.order.pages();
        }
        self.map.pageblock(frame).group = PINNED;
    }

    /// Takes the start of the free block `source` off the lists, and lists the rest anew.
    #[inline]
    pub(super) fn carve(&mut self, source: Block, order: Order, group: u8) -> Block {
        let frame = source.frame.0;
        let region = self.map.region(frame);
        if source.order >= Order::PAGEBLOCK && order < Order::PAGEBLOCK {
            region.prepare_split(frame);
            region.pageblock(frame).group = group;
        }
        let group = region.pageblock(frame).group;
        self.unlink(source, group);
        for half in (order.0..source.order.0).map(Order) {
            self.link(Block::at(frame + half.pages(), half), group, State::FREE, End::Head);
        }
        Block::at(frame, order)
    }

    /// Records a carved block as allocated.
    #[inline]
    pub(super) fn occupy(&mut self, block: Block, usage: Usage) {
        match usage {
            Usage::Pinned => self.hold(block, State::PINNED),
            Usage::Movable(mapping) => {
                self.map.page(block.frame.0).links =
                    Links { next: mapping.owner, previous: mapping.index };
                self.hold(block, State::MOVABLE);
            }
        }
    }

    /// Gives a carved block its state, and counts it against its pageblock.
    #[inline]
    pub(super) fn hold(&mut self, block: Block, state: State) {
        let region = self.map.region(block.frame.0);
        let page = region.page(block.frame.0);
        (page.state, page.order) = (state, block.order.0);
        if block.order < Order::PAGEBLOCK {
            let pageblock = region.pageblock(block.frame.0);
            pageblock.used += small(block.order.pages());
            if state != State::MOVABLE {
                pageblock.pinned += small(block.order.pages());
            }
            if Buckets::is_misfiled(pageblock) {
                self.buckets.refile(&mut self.map, block.frame.0);
            }
        }
    }

    /// Puts a held block back, merged with every free buddy. Buddies in another region do not count.
    #[inline]
    pub(super) fn release(&mut self, mut block: Block, origin: Origin) {
        let Block { frame: Frame(frame), order } = block;
        let region = self.map.region(frame);
        let state = core::mem::replace(&mut region.page(frame).state, State::INNER);
        let pageblock = region.pageblock(frame);
        let group = pageblock.group;
        if order < Order::PAGEBLOCK {
            pageblock.used -= small(order.pages());
            if state == State::PINNED || state == State::LENT {
                pageblock.pinned -= small(order.pages());
            }
            pageblock.stuck = 0;
            if Buckets::is_misfiled(pageblock) {
                self.buckets.refile(&mut self.map, frame);
            }
        }

        while block.order < Order::MAX && self.buddy_is_free(block) {
            self.unlink(block.buddy(), group);
            block = block.parent();
        }

        // Only part of a merged block has been reported, so it is not marked.
        let marked = origin == Origin::Reported && block.order == order;
        let end = self.end_for(block, origin);
        self.link(block, group, if marked { State::REPORTED } else { State::FREE }, end);
        self.loans.needs_poll |= !marked && block.order >= self.settings.reporting_order;
    }

    /// The one place that decides which end of its list a block goes to.
    #[inline]
    fn end_for(&mut self, block: Block, origin: Origin) -> End {
        if origin != Origin::Freed {
            return End::Tail;
        }
        if let Some(end) = self.shuffler.as_mut().and_then(|shuffler| shuffler.toss(block.order)) {
            return end;
        }
        // If the block's own buddy is freed, it will merge twice over. Give that time to happen.
        let may_merge_twice = block.order.0 + 1 < Order::MAX.0;
        if may_merge_twice && self.is_free_beside(block, block.parent().buddy()) {
            End::Tail
        } else {
            End::Head
        }
    }

    #[inline]
    fn buddy_is_free(&mut self, block: Block) -> bool {
        self.is_free_beside(block, block.buddy())
    }

    #[inline]
    fn is_free_beside(&mut self, block: Block, other: Block) -> bool {
        let region = self.map.region(block.frame.0);
        region.holds(other) && {
            let page = region.page(other.frame.0);
            page.state.is_free() && page.order == other.order.0
        }
    }

    #[inline]
    fn link(&mut self, block: Block, group: u8, state: State, end: End) {
        let Block { frame: Frame(frame), order } = block;
        let page = self.map.page(frame);
        (page.state, page.order) = (state, order.0);
        self.lists[order.index()][list_index(order, group)].of(state).push(
            &mut self.map,
            frame,
            end,
        );
        self.free += order.pages();
        if let Some(tally) = self.tally(order, state) {
            *tally += order.pages();
        }
    }

    #[inline]
    fn unlink(&mut self, block: Block, group: u8) -> State {
        let Block { frame: Frame(frame), order } = block;
        let state = core::mem::replace(&mut self.map.page(frame).state, State::INNER);
        self.lists[order.index()][list_index(order, group)].of(state).remove(&mut self.map, frame);
        self.free -= order.pages();
        if let Some(tally) = self.tally(order, state) {
            *tally -= order.pages();
        }
        state
    }

    #[inline]
    fn tally(&mut self, order: Order, state: State) -> Option<&mut u32> {
        if state == State::REPORTED {
            Some(&mut self.reported)
        } else {
            (order >= self.settings.reporting_order).then_some(&mut self.reportable)
        }
    }
}

#[inline]
fn list_index(order: Order, group: u8) -> usize {
    usize::from(if order >= Order::PAGEBLOCK { PINNED } else { group & 1 })
}

#[inline]
#[expect(clippy::cast_possible_truncation, reason = "a pageblock has 512 pages")]
fn small(pages: u32) -> u16 {
    pages as u16
}
