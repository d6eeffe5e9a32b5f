//! Compaction: emptying sparse pageblocks into full ones, so that they can be reported.

use super::buckets::{BUCKETS, SOURCE_BUCKETS};
use super::buddy::{Buddy, MOVABLE, Origin};
use super::list::End;
use super::map::{PAGEBLOCK_PAGES, State};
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
    /// Where the block should go. The allocator has already allocated this one with the same
    /// mapping.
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
    /// Whether this round is over: nothing worth moving is left, except blocks that were refused.
    pub finished: bool,
}

/// The outcome of one step of compaction.
pub(super) enum Step {
    Migrate(Move),
    /// The step was spent on maintaining the buckets.
    Skipped,
    Finished,
}

impl Buddy<'_> {
    /// Pairs a block in the emptiest pageblock with a free block in the fullest. Pages only move
    /// from the head of the buckets towards the tail, so repeated calls terminate.
    pub(super) fn begin_move(&mut self) -> Step {
        if !self.buckets.flush_dirty(&mut self.map) {
            return Step::Skipped;
        }
        if self.buckets.retries > 0 {
            self.buckets.retries -= 1;
            if let Some(frame) = self.buckets.lists[BUCKETS].peek(End::Head) {
                self.set_deferred(frame, false);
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
        let Some((from, free_block)) = pair else {
            self.set_deferred(source, true);
            return Step::Skipped;
        };

        let page = self.map.page(from.frame.0);
        page.state = State::MOVING;
        let mapping = Mapping { owner: page.links.next, index: page.links.previous };
        let to = self.split_off(free_block, from.order, MOVABLE);
        self.mark_allocated(to, Usage::Movable(mapping));
        Step::Migrate(Move { mapping, from, to })
    }

    /// Finishes a move after its owner has answered, and frees whichever block is not in use.
    pub(super) fn end_move(&mut self, Move { from, to, .. }: Move, moved: bool) {
        if !moved {
            // Another CPU's compaction may have started to move `to`, in which case `free` defers
            // the release. It fails only if the owner freed the block that it refused.
            let _ = self.free(to);
        }
        let page = self.map.page(from.frame.0);
        if moved || page.state == State::FREED_WHILE_MOVING {
            self.release(from, Origin::Returned);
        } else {
            page.state = State::MOVABLE;
            self.set_deferred(from.frame.0, true);
        }
    }

    /// Ends the round, and makes the deferred pageblocks due for a retry in the next one.
    fn finish_round(&mut self) -> Step {
        self.buckets.retries = self.buckets.lists[BUCKETS].len();
        Step::Finished
    }

    fn set_deferred(&mut self, frame: u32, is_deferred: bool) {
        self.map.pageblock(frame).deferred = is_deferred.into();
        self.buckets.update_bucket(&mut self.map, frame);
    }
}
