//! Compaction: emptying sparse pageblocks into full ones, so that they can be reported.

use super::buddy::{Buddy, MOVABLE, Origin};
use super::list::{End, List};
use super::map::{Map, PAGEBLOCK_PAGES, Pageblock, Pageblocks, State};
use super::{Mapping, Usage};
use crate::Block;

/// A request to the owner of a movable block: copy it, and use the copy from now on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Move {
    /// The owner and index that the block was allocated with.
    pub mapping: Mapping,
    /// Where the block is.
    pub from: Block,
    /// Where it should go. This block is already allocated with the same mapping.
    pub to: Block,
}

/// What one call of [`Allocator::compact`](crate::Allocator::compact) did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Compaction {
    /// Pages that their owners moved.
    pub moved: u32,
    /// Blocks that their owners would not move. If there were any, a later round may do more.
    pub refused: u32,
    /// Whether this round is over: nothing that is worth moving is left, but for what was refused.
    pub finished: bool,
}

const FILED_PER_STEP: u32 = 64;
const BUCKET_PAGES: u16 = 16;
const BUCKETS: usize = PAGEBLOCK_PAGES as usize / BUCKET_PAGES as usize;
/// A pageblock that is seven eighths full costs too much copying for what it frees.
const SOURCE_BUCKETS: usize = BUCKETS * 7 / 8;

/// The partly used pageblocks that hold only movable pages, sorted by how full they are. Each is
/// listed under its first frame.
pub(super) struct Buckets {
    /// The one after the fullest has the pageblocks that were set aside.
    lists: [List; BUCKETS + 1],
    /// How many of those are due another try.
    retries: u32,
    /// A frame of the latest pageblock to change, and how many are chained from it. They are filed
    /// when compaction runs, so that allocating and freeing need not do it.
    changed: (u32, u32),
}

impl Buckets {
    pub const fn new() -> Self {
        Self { lists: [List::EMPTY; BUCKETS + 1], retries: 0, changed: (0, 0) }
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "there are 32 buckets")]
    fn proper_bucket(pageblock: &Pageblock) -> u8 {
        let partly_used = (1..PAGEBLOCK_PAGES).contains(&u32::from(pageblock.used));
        match (partly_used && pageblock.pinned == 0, pageblock.stuck) {
            (false, _) => 0,
            (true, 0) => (pageblock.used / BUCKET_PAGES + 1) as u8,
            (true, _) => BUCKETS as u8 + 1,
        }
    }

    #[inline(always)]
    pub fn note_change(&mut self, pageblock: &mut Pageblock, frame: u32) {
        if pageblock.has_changed == 0 {
            (pageblock.has_changed, pageblock.next_changed) = (1, self.changed.0);
            self.changed = (frame, self.changed.1 + 1);
        }
    }

    /// Files some of the pageblocks that have changed, and returns whether that was all of them.
    fn catch_up(&mut self, map: &mut Map<'_>) -> bool {
        for _ in 0..self.changed.1.min(FILED_PER_STEP) {
            let (frame, count) = self.changed;
            let pageblock = map.pageblock(frame);
            (pageblock.has_changed, self.changed) = (0, (pageblock.next_changed, count - 1));
            self.refile(map, frame);
        }
        self.changed.1 == 0
    }

    fn refile(&mut self, map: &mut Map<'_>, frame: u32) {
        let pageblock = map.pageblock(frame);
        let new = Self::proper_bucket(pageblock);
        let old = core::mem::replace(&mut pageblock.bucket, new);
        if old == new {
            return;
        }
        let first = frame & !(PAGEBLOCK_PAGES - 1);
        if let Some(bucket) = old.checked_sub(1) {
            self.lists[usize::from(bucket)].remove(&mut Pageblocks(map), first);
        }
        if let Some(bucket) = new.checked_sub(1) {
            self.lists[usize::from(bucket)].push(&mut Pageblocks(map), first, End::Tail);
        }
    }
}

pub(super) enum Step {
    Ask(Move),
    /// The step went on keeping the buckets in order.
    Skipped,
    Finished,
}

impl Buddy<'_> {
    /// Pairs a block of the emptiest pageblock with a gap in the fullest. Pages only ever flow from
    /// the head of the buckets towards their tail, so repeating this comes to an end.
    pub(super) fn begin_move(&mut self) -> Step {
        if !self.buckets.catch_up(&mut self.map) {
            return Step::Skipped;
        }
        if self.buckets.retries > 0 {
            self.buckets.retries -= 1;
            if let Some(frame) = self.buckets.lists[BUCKETS].peek(End::Head) {
                self.set_aside(frame, false);
            }
            return Step::Skipped;
        }
        let sources = &self.buckets.lists[..SOURCE_BUCKETS];
        let Some(source) = sources.iter().find_map(|bucket| bucket.peek(End::Head)) else {
            return self.finish_round();
        };
        let targets =
            self.buckets.lists[..BUCKETS].iter().rev().filter_map(|bucket| bucket.peek(End::Tail));
        let mut targets = targets.filter(|&target| target != source).peekable();
        if targets.peek().is_none() {
            return self.finish_round();
        }

        let frames = |first| first..first + PAGEBLOCK_PAGES;
        let from = self.map.first_block(frames(source), |_, state| state == State::MOVABLE);
        let pair = from.and_then(|from| {
            let fits = |order, state: State| state.is_free() && order >= from.order;
            Some((from, targets.find_map(|target| self.map.first_block(frames(target), fits))?))
        });
        let Some((from, gap)) = pair else {
            self.set_aside(source, true);
            return Step::Skipped;
        };

        let page = self.map.page(from.frame.0);
        page.state = State::MOVING;
        let mapping = Mapping { owner: page.links.next, index: page.links.previous };
        let to = self.carve(gap, from.order, MOVABLE);
        self.occupy(to, Usage::Movable(mapping));
        Step::Ask(Move { mapping, from, to })
    }

    pub(super) fn end_move(&mut self, Move { from, to, .. }: Move, moved: bool) {
        if !moved {
            // Another CPU's compaction may have started to move `to`; `free` knows how to wait for
            // that. It fails only if the owner freed a block that it refused.
            let _ = self.free(to);
        }
        let page = self.map.page(from.frame.0);
        if moved || page.state == State::FREED_WHILE_MOVING {
            self.release(from, Origin::Returned);
        } else {
            page.state = State::MOVABLE;
            self.set_aside(from.frame.0, true);
        }
    }

    fn finish_round(&mut self) -> Step {
        self.buckets.retries = self.buckets.lists[BUCKETS].len();
        Step::Finished
    }

    fn set_aside(&mut self, frame: u32, is_aside: bool) {
        self.map.pageblock(frame).stuck = is_aside.into();
        self.buckets.refile(&mut self.map, frame);
    }
}
