//! The buddy lists: splitting, merging and grouping by pageblock.

use core::ops::Range;

use super::balloon_state::BalloonState;
use super::buckets::Buckets;
use super::list::{End, Links, List};
use super::map::{Map, PAGEBLOCK_PAGES, State};
use super::shuffle::Shuffler;
use super::{FreeError, RegionError, Settings, Shuffle, Usage};
use crate::{Block, Frame, Order};

/// The free blocks of a split pageblock are listed under that pageblock's group (its migrate type,
/// in Linux terms). Whole free pageblocks can serve either group, and are listed under `PINNED`.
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
    #[inline(always)]
    fn first(&self) -> Option<u32> {
        self.unreported.peek(End::Head).or(self.reported.peek(End::Head))
    }

    #[inline(always)]
    fn of(&mut self, state: State) -> &mut List {
        if state == State::REPORTED { &mut self.reported } else { &mut self.unreported }
    }
}

/// Why a block is going onto a free list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Origin {
    /// Its user has freed the block.
    Freed,
    /// A block that is not known to be reported and was not freed by its user: it comes from a
    /// deflation, an aborted report or a migration.
    Returned,
    /// The device has completed a report of the block.
    Reported,
}

/// All of the allocator's state, which one lock protects. `compact` and `isolate` add the methods
/// for compaction and for the balloon driver.
pub(crate) struct Buddy<'m> {
    pub(super) settings: Settings,
    pub(super) map: Map<'m>,
    /// The free lists, by order and then by group.
    pub(super) lists: [[FreeList; 2]; Order::COUNT],
    /// For each group, a bitmap of the orders whose free list is not empty.
    nonempty_orders: [u16; 2],
    pub(super) buckets: Buckets,
    pub(super) balloon_state: BalloonState,
    shuffler: Option<Shuffler>,
    /// Pages in all regions.
    pub(super) total: u32,
    /// Pages on the free lists.
    pub(super) free: u32,
    /// Free pages in blocks that have been reported.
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
            nonempty_orders: [0; 2],
            buckets: Buckets::new(),
            balloon_state: BalloonState::new(),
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
        let mut next = frames.start.0;
        let end = frames.end.0;
        self.map.add(frames, metadata)?;
        self.total += end - next;

        // A pageblock that is only partly inside the region can never be reported whole. Counting
        // its missing pages as pinned makes compaction skip it. It stays in the `PINNED` group, so
        // pinned allocations use it first.
        let region = self.map.region(next);
        for edge in [next, end - 1] {
            let present = region.pageblock_frames(edge);
            let missing = pages_as_u16(PAGEBLOCK_PAGES - (present.end - present.start));
            if missing > 0 {
                region.prepare_split(edge);
                let pageblock = region.pageblock(edge);
                pageblock.used = missing;
                pageblock.pinned = missing;
            }
        }

        while next < end {
            let fits =
                |order: &Order| next.is_multiple_of(order.pages()) && order.pages() <= end - next;
            let order = Order::PAGE.up_to(Order::MAX).rfind(fits).unwrap_or(Order::PAGE);
            self.link(Block::at(next, order), PINNED, State::FREE, End::Tail);
            next += order.pages();
        }
        self.shuffle();
        self.balloon_state.needs_poll = true;
        Ok(())
    }

    pub(super) fn set_shuffle(&mut self, shuffle: Option<Shuffle>) {
        self.shuffler = shuffle.map(Shuffler::new);
        self.shuffle();
    }

    fn shuffle(&mut self) {
        if let Some(shuffler) = &mut self.shuffler {
            let largest = &mut self.lists[Order::MAX.index()][usize::from(PINNED)];
            shuffler.permute(&mut largest.unreported, &mut self.map);
            shuffler.permute(&mut largest.reported, &mut self.map);
        }
    }

    #[inline(always)]
    pub(super) fn allocate(&mut self, order: Order, usage: Usage) -> Option<Block> {
        let group = if usage == Usage::Pinned { PINNED } else { MOVABLE };
        let source = self.pick(order, group)?;
        let was_reported = self.map.page(source.frame.0).state == State::REPORTED;
        let block = self.split_off(source, order, group);
        self.mark_allocated(block, usage);
        if source.order >= self.settings.reporting_order {
            self.balloon_state.record_allocation(source.order, was_reported, self.reportable);
        }
        Some(block)
    }

    #[inline(always)]
    pub(super) fn free(&mut self, block: Block) -> Result<(), FreeError> {
        if self.state_of_allocated(block)? == State::MOVING {
            self.map.page(block.frame.0).state = State::FREED_WHILE_MOVING;
        } else {
            self.release(block, Origin::Freed);
        }
        Ok(())
    }

    /// Changes the usage of an allocated block. Returns `false`, and changes nothing, while the
    /// block's owner is being asked to move it.
    pub(super) fn set_usage(&mut self, block: Block, usage: Usage) -> Result<bool, FreeError> {
        let can_change = self.state_of_allocated(block)? != State::MOVING;
        if can_change {
            self.unmark_used(block);
            self.mark_allocated(block, usage);
        }
        Ok(can_change)
    }

    /// Validates a caller-supplied block, and returns its state if it is allocated.
    #[inline(always)]
    fn state_of_allocated(&mut self, block: Block) -> Result<State, FreeError> {
        let frame = block.frame;
        let page = self.map.find(frame.0).ok_or(FreeError::OutsideMemory(frame))?.inspect(frame.0);
        let allocated = Order(page.order);
        if ![State::PINNED, State::MOVABLE, State::MOVING].contains(&page.state) {
            Err(FreeError::NotAllocated(frame))
        } else if allocated != block.order {
            Err(FreeError::WrongOrder { frame, allocated, given: block.order })
        } else {
            Ok(page.state)
        }
    }

    /// Chooses the free block that an allocation will be split from.
    #[inline(always)]
    pub(super) fn pick(&mut self, order: Order, group: u8) -> Option<Block> {
        // These are bitmaps of orders. Whole free pageblocks serve either group.
        let large_enough = |orders: u16| orders >> order.0 << order.0;
        let whole = self.nonempty_orders[usize::from(PINNED)] & u16::MAX << Order::PAGEBLOCK.0;
        let own = large_enough(self.nonempty_orders[usize::from(group & 1)] | whole);
        if own != 0 {
            return self.first(own.trailing_zeros(), group);
        }
        let others = large_enough(self.nonempty_orders[usize::from(!group & 1)]);
        if group == MOVABLE {
            // A movable page can be migrated out later, so it takes the smallest free block that
            // fits and does not claim the pageblock.
            return self.first(others.trailing_zeros(), PINNED);
        }
        // A pinned page keeps its pageblock from being compacted. Claim the pageblock with the
        // largest free block, so that later pinned allocations go there too.
        let block = self.first(others.checked_ilog2()?, MOVABLE)?;
        self.claim_for_pinned(block.frame.0);
        Some(block)
    }

    /// The block at the head of a free list, or `None` if `order` is out of range.
    #[inline(always)]
    fn first(&self, order: u32, group: u8) -> Option<Block> {
        let order = Order::new(order.try_into().ok()?)?;
        Some(Block::at(self.lists[order.index()][list_index(order, group)].first()?, order))
    }

    /// Moves the pageblock of `frame`, and its free blocks, from the movable group to the pinned
    /// one.
    fn claim_for_pinned(&mut self, frame: u32) {
        let mut frames = self.map.region(frame).pageblock_frames(frame);
        while let Some(piece) = self.map.first_block(frames.clone(), |_, state| state.is_free()) {
            let state = self.unlink(piece, MOVABLE);
            self.link(piece, PINNED, state, End::Head);
            frames.start = piece.frame.0 + piece.order.pages();
        }
        self.map.pageblock(frame).group = PINNED;
    }

    /// Splits a block of `order` off the start of the free block `source`, and puts the remainder
    /// back on the free lists.
    #[inline(always)]
    pub(super) fn split_off(&mut self, source: Block, order: Order, group: u8) -> Block {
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

    /// Marks a block from [`Self::split_off`] as allocated.
    #[inline(always)]
    pub(super) fn mark_allocated(&mut self, block: Block, usage: Usage) {
        match usage {
            Usage::Pinned => self.mark_used(block, State::PINNED),
            Usage::Movable(mapping) => {
                self.map.page(block.frame.0).links =
                    Links { next: mapping.owner, previous: mapping.index };
                self.mark_used(block, State::MOVABLE);
            }
        }
    }

    /// Sets the state of a block that is off the free lists, and adds it to its pageblock's counts.
    #[inline(always)]
    pub(super) fn mark_used(&mut self, block: Block, state: State) {
        let region = self.map.region(block.frame.0);
        let page = region.page(block.frame.0);
        page.state = state;
        page.order = block.order.0;
        if block.order < Order::PAGEBLOCK {
            let pageblock = region.pageblock(block.frame.0);
            pageblock.used += pages_as_u16(block.order.pages());
            if state != State::MOVABLE {
                pageblock.pinned += pages_as_u16(block.order.pages());
            }
            self.buckets.mark_dirty(pageblock, block.frame.0);
        }
    }

    /// Undoes [`Self::mark_used`], and returns the group of the block's pageblock.
    #[inline(always)]
    fn unmark_used(&mut self, Block { frame: Frame(frame), order }: Block) -> u8 {
        let region = self.map.region(frame);
        let state = core::mem::replace(&mut region.page(frame).state, State::INNER);
        let pageblock = region.pageblock(frame);
        let group = pageblock.group;
        if order < Order::PAGEBLOCK {
            pageblock.used -= pages_as_u16(order.pages());
            if state == State::PINNED || state == State::ISOLATED {
                pageblock.pinned -= pages_as_u16(order.pages());
            }
            pageblock.deferred = 0;
            self.buckets.mark_dirty(pageblock, frame);
        }
        group
    }

    /// Returns a used block to the free lists, merging it with free buddies in the same region.
    #[inline(always)]
    pub(super) fn release(&mut self, mut block: Block, origin: Origin) {
        let order = block.order;
        let group = self.unmark_used(block);
        while block.order < Order::MAX && self.buddy_is_free(block) {
            self.unlink(block.buddy(), group);
            block = block.parent();
        }

        // Only part of a merged block has been reported, so it is not marked as reported.
        let is_reported = origin == Origin::Reported && block.order == order;
        let end = self.end_for(block, origin, is_reported);
        self.link(block, group, if is_reported { State::REPORTED } else { State::FREE }, end);
        if !is_reported && block.order >= self.settings.reporting_order {
            self.balloon_state.needs_poll = true;
            self.balloon_state.activity += u64::from(origin == Origin::Freed);
        }
    }

    /// Decides whether a block goes to the head or the tail of its free list.
    #[inline(always)]
    fn end_for(&mut self, block: Block, origin: Origin, is_reported: bool) -> End {
        // Reported blocks have their own list, which is used after the unreported one. The most
        // recently reported goes first, since a host that frees lazily is most likely to still have
        // it resident.
        if is_reported && self.shuffler.is_none() {
            return End::Head;
        }
        if origin != Origin::Freed {
            return End::Tail;
        }
        if let Some(end) =
            self.shuffler.as_mut().and_then(|shuffler| shuffler.random_end(block.order))
        {
            return end;
        }
        // If the parent's buddy is free, freeing this block's buddy will merge two orders up. Put
        // the block at the tail, so that it is more likely to stay free until then.
        let may_merge_twice = block.order.0 + 1 < Order::MAX.0;
        if may_merge_twice && self.is_free_in_same_region(block, block.parent().buddy()) {
            End::Tail
        } else {
            End::Head
        }
    }

    #[inline(always)]
    fn buddy_is_free(&mut self, block: Block) -> bool {
        self.is_free_in_same_region(block, block.buddy())
    }

    #[inline(always)]
    fn is_free_in_same_region(&mut self, block: Block, other: Block) -> bool {
        let region = self.map.region(block.frame.0);
        region.holds(other) && {
            let page = region.page(other.frame.0);
            // `&` rather than `&&` avoids a second unpredictable branch.
            page.state.is_free() & (page.order == other.order.0)
        }
    }

    /// Puts a block on a free list, and adds it to the counts.
    #[inline(always)]
    fn link(&mut self, block: Block, group: u8, state: State, end: End) {
        let Block { frame: Frame(frame), order } = block;
        let index = list_index(block.order, group);
        let list = self.lists[order.index()][index].of(state);
        let page = self.map.page(frame);
        let links = list.links_at(end);
        page.state = state;
        page.order = order.0;
        page.links = links;
        list.attach(&mut self.map, frame, links);
        self.nonempty_orders[index] |= 1 << order.0;
        self.free += order.pages();
        if let Some(counter) = self.counter_for(order, state) {
            *counter += order.pages();
        }
    }

    /// Takes a block off its free list and out of the counts, and returns the state that it had.
    #[inline(always)]
    fn unlink(&mut self, block: Block, group: u8) -> State {
        let Block { frame: Frame(frame), order } = block;
        let index = list_index(block.order, group);
        let page = self.map.page(frame);
        let lists = &mut self.lists[order.index()][index];
        let state = core::mem::replace(&mut page.state, State::INNER);
        let links = page.links;
        lists.of(state).detach(&mut self.map, links);
        self.nonempty_orders[index] ^=
            u16::from(lists.unreported.len() | lists.reported.len() == 0) << order.0;
        self.free -= order.pages();
        if let Some(counter) = self.counter_for(order, state) {
            *counter -= order.pages();
        }
        state
    }

    /// The count, besides `free`, that includes a free block of this order and state.
    #[inline(always)]
    fn counter_for(&mut self, order: Order, state: State) -> Option<&mut u32> {
        if state == State::REPORTED {
            Some(&mut self.reported)
        } else {
            (order >= self.settings.reporting_order).then_some(&mut self.reportable)
        }
    }
}

#[inline(always)]
fn list_index(order: Order, group: u8) -> usize {
    usize::from(if order >= Order::PAGEBLOCK { PINNED } else { group & 1 })
}

#[inline(always)]
#[expect(clippy::cast_possible_truncation, reason = "a pageblock has 512 pages")]
fn pages_as_u16(pages: u32) -> u16 {
    pages as u16
}
