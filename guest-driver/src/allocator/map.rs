//! The memory map: regions, and the metadata of their pages and pageblocks.

use core::ops::Range;

use zerocopy::{FromBytes, FromZeros, IntoBytes, KnownLayout};

use super::list::{Links, Nodes};
use crate::{Block, Frame, Order, RegionError};

/// The most regions that one allocator takes.
pub const MAX_REGIONS: usize = 32;

pub(super) const PAGEBLOCK_PAGES: u32 = Order::PAGEBLOCK.pages();

/// The state of a page. It is a plain byte rather than an enum, so that any bytes are valid
/// metadata.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, KnownLayout)]
#[repr(transparent)]
pub(super) struct State(u8);

impl State {
    /// Not the first page of a block.
    pub const INNER: Self = Self(0);
    pub const FREE: Self = Self(1);
    /// Free, and reported to the host.
    pub const REPORTED: Self = Self(2);
    pub const PINNED: Self = Self(3);
    /// Allocated; `links` holds the owner and the index.
    pub const MOVABLE: Self = Self(4);
    /// Allocated, and its owner is being asked to move it.
    pub const MOVING: Self = Self(5);
    /// Freed by its owner during a move. It goes to the free lists when the move ends.
    pub const FREED_WHILE_MOVING: Self = Self(6);
    /// Off the free lists for the device: in a report, in the balloon, or in an inflate or deflate
    /// request.
    pub const ISOLATED: Self = Self(7);

    #[inline(always)]
    pub fn is_free(self) -> bool {
        (Self::FREE.0..=Self::REPORTED.0).contains(&self.0)
    }
}

/// The metadata of a page, like Linux's `struct page`. Only a block's first page has a meaningful
/// order and links.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub(super) struct Page {
    pub links: Links,
    pub state: State,
    pub order: u8,
    padding: [u8; 2],
}

/// The metadata of an aligned 2 MiB of pages.
#[derive(FromBytes, IntoBytes, KnownLayout)]
#[repr(C)]
pub(super) struct Pageblock {
    /// The metadata of the first page. Keeping it here leaves the other pages' metadata untouched,
    /// and so not resident on the host, until the pageblock is first split.
    first: Page,
    /// Links in the list of its compaction bucket.
    pub links: Links,
    /// The next pageblock in compaction's dirty list. Valid only if `is_dirty` is not 0.
    pub next_dirty: u32,
    pub is_dirty: u32,
    /// One slot of the array that the shuffle permutes.
    pub scratch: u32,
    /// Pages that are not free, counted only while the pageblock is split.
    pub used: u16,
    /// How many of the `used` pages cannot be moved.
    pub pinned: u16,
    /// The group of free lists that its free blocks go to.
    pub group: u8,
    /// One more than its compaction bucket, or 0 if it is in none.
    pub bucket: u8,
    /// Not 0 while compaction skips this pageblock until the next round.
    pub deferred: u8,
    /// Not 0 once the metadata of the other pages has been initialised.
    pages_initialised: u8,
}

/// Bytes of metadata that [`Allocator::add_region`](crate::Allocator::add_region) needs for
/// `frames`: a little over 12 for each page of every pageblock that the range touches.
pub const fn metadata_bytes(frames: Range<Frame>) -> usize {
    let each = size_of::<Pageblock>() + PAGEBLOCK_PAGES as usize * size_of::<Page>();
    pageblocks(frames.start.0, frames.end.0) * each + align_of::<Pageblock>() - 1
}

const fn pageblocks(start: u32, end: u32) -> usize {
    end.div_ceil(PAGEBLOCK_PAGES).saturating_sub(start / PAGEBLOCK_PAGES) as usize
}

/// A range of frames, and its metadata in the buffer that the kernel supplied.
pub(super) struct Region<'m> {
    pub start: u32,
    pub end: u32,
    blocks: &'m mut [Pageblock],
    pages: &'m mut [Page],
}

impl Region<'_> {
    const fn empty() -> Self {
        Self { start: 0, end: 0, blocks: &mut [], pages: &mut [] }
    }

    #[inline(always)]
    pub fn holds(&self, block: Block) -> bool {
        self.holds_frame(block.frame.0) && self.end - block.frame.0 >= block.order.pages()
    }

    #[inline(always)]
    fn holds_frame(&self, frame: u32) -> bool {
        frame.wrapping_sub(self.start) < self.end - self.start
    }

    /// The index of a frame in `pages`, which starts at the pageblock boundary at or below `start`.
    #[inline(always)]
    fn offset(&self, frame: u32) -> usize {
        (frame - (self.start & !(PAGEBLOCK_PAGES - 1))) as usize
    }

    #[inline(always)]
    pub fn pageblock(&mut self, frame: u32) -> &mut Pageblock {
        &mut self.blocks[self.offset(frame) / PAGEBLOCK_PAGES as usize]
    }

    /// The metadata of a page that starts a pageblock, or whose pageblock has been split.
    #[inline(always)]
    pub fn page(&mut self, frame: u32) -> &mut Page {
        if frame.is_multiple_of(PAGEBLOCK_PAGES) {
            &mut self.pageblock(frame).first
        } else {
            &mut self.pages[self.offset(frame)]
        }
    }

    /// The metadata of any page, even if it is not initialised yet. Used for caller-supplied
    /// frames.
    #[inline(always)]
    pub fn inspect(&mut self, frame: u32) -> Page {
        if frame.is_multiple_of(PAGEBLOCK_PAGES) || self.pageblock(frame).pages_initialised != 0 {
            *self.page(frame)
        } else {
            Page::new_zeroed()
        }
    }

    /// Initialises the metadata of all pages in `frame`'s pageblock, if that has not been done.
    #[inline(always)]
    pub fn prepare_split(&mut self, frame: u32) {
        if core::mem::replace(&mut self.pageblock(frame).pages_initialised, 1) == 0 {
            let first = self.offset(frame & !(PAGEBLOCK_PAGES - 1));
            self.pages[first..first + PAGEBLOCK_PAGES as usize].zero();
        }
    }

    /// The frames of `frame`'s pageblock that lie in this region.
    pub fn pageblock_frames(&self, frame: u32) -> Range<u32> {
        let first = frame & !(PAGEBLOCK_PAGES - 1);
        first.max(self.start)..first.saturating_add(PAGEBLOCK_PAGES).min(self.end)
    }
}

pub(super) struct Map<'m> {
    /// Unused slots hold empty regions, and come last.
    regions: [Region<'m>; MAX_REGIONS],
    /// The index of the last region found, which is nearly always the next one needed.
    recent: usize,
}

impl<'m> Map<'m> {
    pub const fn new() -> Self {
        Self { regions: [const { Region::empty() }; MAX_REGIONS], recent: 0 }
    }

    pub fn add(&mut self, frames: Range<Frame>, metadata: &'m mut [u8]) -> Result<(), RegionError> {
        let start = frames.start.0;
        let end = frames.end.0;
        if frames.is_empty() {
            return Err(RegionError::Empty);
        }
        if let Some(other) =
            self.regions.iter().find(|other| start < other.end && other.start < end)
        {
            return Err(RegionError::Overlap(Frame(other.start)));
        }
        let slot = self.regions.iter_mut().find(|slot| slot.end == 0);
        let slot = slot.ok_or(RegionError::TooMany)?;

        let needed = metadata_bytes(frames);
        let given = metadata.len();
        let too_small = RegionError::MetadataTooSmall { needed, given };
        if given < needed {
            return Err(too_small);
        }
        let skip = metadata.as_ptr().addr().wrapping_neg() % align_of::<Pageblock>();
        let count = pageblocks(start, end);
        let (blocks, rest) =
            <[Pageblock]>::mut_from_prefix_with_elems(&mut metadata[skip..], count)
                .map_err(|_| too_small)?;
        let (pages, _) =
            <[Page]>::mut_from_prefix_with_elems(rest, count * PAGEBLOCK_PAGES as usize)
                .map_err(|_| too_small)?;
        blocks.zero();
        *slot = Region { start, end, blocks, pages };
        Ok(())
    }

    #[inline(always)]
    pub fn find(&mut self, frame: u32) -> Option<&mut Region<'m>> {
        if !self.regions[self.recent % MAX_REGIONS].holds_frame(frame) {
            self.recent = self.search(frame)?;
        }
        Some(&mut self.regions[self.recent % MAX_REGIONS])
    }

    #[cold]
    fn search(&self, frame: u32) -> Option<usize> {
        self.regions.iter().position(|region| region.holds_frame(frame))
    }

    /// The region of a frame that is known to be managed by the allocator.
    #[inline(always)]
    pub fn region(&mut self, frame: u32) -> &mut Region<'m> {
        self.find(frame).expect("the lists hold only frames of the regions")
    }

    #[inline(always)]
    pub fn page(&mut self, frame: u32) -> &mut Page {
        self.region(frame).page(frame)
    }

    #[inline(always)]
    pub fn pageblock(&mut self, frame: u32) -> &mut Pageblock {
        self.region(frame).pageblock(frame)
    }

    /// The block that starts at `frame`, and its state.
    pub fn block_at(&mut self, frame: u32) -> (Block, State) {
        let page = self.page(frame);
        (Block::at(frame, Order(page.order)), page.state)
    }

    /// The first block in `frames` that `wanted` accepts. `frames` must lie in one split pageblock.
    pub fn first_block(
        &mut self,
        mut frames: Range<u32>,
        wanted: impl Fn(Order, State) -> bool,
    ) -> Option<Block> {
        while !frames.is_empty() {
            let (block, state) = self.block_at(frames.start);
            if wanted(block.order, state) {
                return Some(block);
            }
            frames.start += block.order.pages();
        }
        None
    }

    /// Slot `index` of an array with one slot for each pageblock of every region.
    pub fn scratch(&mut self, mut index: usize) -> &mut u32 {
        for region in &mut self.regions {
            if index < region.blocks.len() {
                return &mut region.blocks[index].scratch;
            }
            index -= region.blocks.len();
        }
        unreachable!("no list of large blocks is longer than the number of pageblocks")
    }
}

impl Nodes for Map<'_> {
    #[inline(always)]
    fn links(&mut self, frame: u32) -> &mut Links {
        &mut self.page(frame).links
    }
}

/// A view of the map whose list nodes are pageblocks rather than pages.
pub(super) struct Pageblocks<'a, 'm>(pub &'a mut Map<'m>);

impl Nodes for Pageblocks<'_, '_> {
    #[inline(always)]
    fn links(&mut self, frame: u32) -> &mut Links {
        &mut self.0.pageblock(frame).links
    }
}
