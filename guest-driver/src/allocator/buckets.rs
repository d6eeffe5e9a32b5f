//! The index from which compaction picks its source and target pageblocks.

use super::list::{End, List};
use super::map::{Map, PAGEBLOCK_PAGES, Pageblock, Pageblocks};

/// The most dirty pageblocks that one step of compaction moves to their buckets.
const DIRTY_PER_STEP: u32 = 64;
/// Pageblocks are sorted into buckets by their used pages, in steps of this many.
const BUCKET_PAGES: u16 = 16;
pub(super) const BUCKETS: usize = PAGEBLOCK_PAGES as usize / BUCKET_PAGES as usize;
/// Only pageblocks in this many of the emptiest buckets are emptied. A pageblock that is seven
/// eighths full would cost too much copying for what it frees.
pub(super) const SOURCE_BUCKETS: usize = BUCKETS * 7 / 8;

/// The partly used pageblocks that hold only movable pages, bucketed by how full they are. A
/// pageblock is identified by its first frame.
pub(super) struct Buckets {
    /// One list per bucket, emptiest first. The extra last list holds the deferred pageblocks.
    pub lists: [List; BUCKETS + 1],
    /// How many deferred pageblocks are due to be retried.
    pub retries: u32,
    /// A frame in the first of the dirty pageblocks, which are those whose counts have changed.
    /// They are moved to the right bucket when compaction runs, which keeps that work out of
    /// allocation and freeing.
    first_dirty: u32,
    /// The length of the list of dirty pageblocks.
    dirty_count: u32,
}

impl Buckets {
    pub const fn new() -> Self {
        Self { lists: [List::EMPTY; BUCKETS + 1], retries: 0, first_dirty: 0, dirty_count: 0 }
    }

    /// The value that [`Pageblock::bucket`] should have: one more than the index of its list, or 0
    /// if compaction has no use for the pageblock.
    #[inline]
    #[expect(clippy::cast_possible_truncation, reason = "there are 32 buckets")]
    fn bucket_for(pageblock: &Pageblock) -> u8 {
        let partly_used = (1..PAGEBLOCK_PAGES).contains(&u32::from(pageblock.used));
        match (partly_used && pageblock.pinned == 0, pageblock.deferred) {
            (false, _) => 0,
            (true, 0) => (pageblock.used / BUCKET_PAGES + 1) as u8,
            (true, _) => BUCKETS as u8 + 1,
        }
    }

    /// Puts the pageblock of `frame` on the dirty list, unless it is there already.
    #[inline(always)]
    pub fn mark_dirty(&mut self, pageblock: &mut Pageblock, frame: u32) {
        if pageblock.is_dirty == 0 {
            pageblock.is_dirty = 1;
            pageblock.next_dirty = self.first_dirty;
            self.first_dirty = frame;
            self.dirty_count += 1;
        }
    }

    /// Moves a bounded number of dirty pageblocks to the right bucket, and returns whether none is
    /// left.
    pub fn flush_dirty(&mut self, map: &mut Map<'_>) -> bool {
        for _ in 0..self.dirty_count.min(DIRTY_PER_STEP) {
            let frame = self.first_dirty;
            let pageblock = map.pageblock(frame);
            pageblock.is_dirty = 0;
            self.first_dirty = pageblock.next_dirty;
            self.dirty_count -= 1;
            self.update_bucket(map, frame);
        }
        self.dirty_count == 0
    }

    /// Moves the pageblock of `frame` to the bucket that it belongs in.
    pub fn update_bucket(&mut self, map: &mut Map<'_>, frame: u32) {
        let pageblock = map.pageblock(frame);
        let new = Self::bucket_for(pageblock);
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
