//! Compaction: emptying sparse pageblocks into full ones, so that they can be reported.

use super::buddy::{Buddy, MOVABLE, Origin};
use super::list::{End, List};
use super::map::{Map, PAGEBLOCK_PAGES, Pageblock, Pageblocks, State};
use super::{Mapping, Usage};
use crate::Block;

/// A request to the owner of a movable block: copy it, and use the copy from now on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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
pub struct Compaction {
    /// Pages that their owners moved.
    pub moved: u32,
    /// Whether nothing is left that is worth moving.
    pub finished: bool,
}

const BUCKET_PAGES: u16 = 16;
const BUCKETS: usize = PAGEBLOCK_PAGES as usize / BUCKET_PAGES as usize;
/// A pageblock that is seven eighths full costs too much copying for what it frees.
const SOURCE_BUCKETS: usize = BUCKETS * 7 / 8;

/// The partly used pageblocks that hold only movable pages, sorted by how full they are. Each is
/// listed under its first frame.
pub(super) struct Buckets([List; BUCKETS]);

impl Buckets {
    pub const fn new() -> Self {
        Self([List::EMPTY; BUCKETS])
    }

    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "there are 32 buckets")]
    fn proper_bucket(pageblock: &Pageblock) -> u8 {
        let partly_used = (1..PAGEBLOCK_PAGES).contains(&u32::from(pageblock.used));
        if partly_used && pageblock.pinned == 0 && pageblock.stuck == 0 {
            (pageblock.used / BUCKET_PAGES + 1) as u8
        } else {
            0
        }
    }

    #[inline]
    pub fn is_misfiled(pageblock: &Pageblock) -> bool {
        pageblock.bucket != Self::proper_bucket(pageblock)
    }

    pub fn refile(&mut self, map: &mut Map<'_>, frame: u32) {
        let pageblock = map.pageblock(frame);
        let new = Self::proper_bucket(pageblock);
        let old = core::mem::replace(&mut pageblock.bucket, new);
        let first = frame & !(PAGEBLOCK_PAGES - 1);
        if let Some(bucket) = old.checked_sub(1) {
            self.0[usize::from(bucket)].remove(&mut Pageblocks(map), first);
        }
        if let Some(bucket) = new.checked_sub(1) {
            self.0[usize::from(bucket)].push(&mut Pageblocks(map), first, End::Tail);
        }
    }
}

pub(super) enum Step {
    Ask(Move),
    /// The emptiest pageblock cannot be cleared and has been set aside.
    Skipped,
    Finished,
}

impl Buddy<'_> {
    /// Pairs a block of the emptiest pageblock with a gap in the fullest. Pages only ever flow from
    /// the head of the buckets towards their tail, so repeating this comes to an end.
    pub(super) fn begin_move(&mut self) -> Step {
        let sources = &self.buckets.0[..SOURCE_BUCKETS];
        let Some(source) = sources.iter().find_map(|bucket| bucket.peek(End::Head)) else {
            return Step::Finished;
        };
        let targets = self.buckets.0.iter().rev().filter_map(|bucket| bucket.peek(End::Tail));
        let mut targets = targets.filter(|&target| target != source).peekable();
        if targets.peek().is_none() {
            return Step::Finished;
        }

        let frames = |first| first..first + PAGEBLOCK_PAGES;
        let from = self.map.first_block(frames(source), |_, state| state == State::MOVABLE);
        let pair = from.and_then(|from| {
            let fits = |order, state: State| state.is_free() && order >= from.order;
            Some((from, targets.find_map(|target| self.map.first_block(frames(target), fits))?))
        });
        let Some((from, gap)) = pair else {
            self.set_aside(source);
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
            self.set_aside(from.frame.0);
        }
    }

    fn set_aside(&mut self, frame: u32) {
        self.map.pageblock(frame).stuck = 1;
        self.buckets.refile(&mut self.map, frame);
    }
}
