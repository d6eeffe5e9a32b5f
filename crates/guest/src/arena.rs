//! A workload's memory: numbered blocks, with a known value in every page to detect data loss.

use ebb_guest_driver::{Block, Frame, Mapping, Move, Order, Usage};
use ebb_units::Size;

use crate::system::size_of_pages;
use crate::{Failure, Platform, System};

/// The slot-to-frame table is stored in chunks of one pageblock, each with this many slots.
const SLOTS_PER_CHUNK: u32 = Order::PAGEBLOCK.pages() * 1024;
/// Enough for 1 TiB of single pages.
const MAX_CHUNKS: usize = 512;
/// The table's entry for a slot that has no block.
const VACANT: u32 = u32::MAX;

/// A fixed number of slots, each of which can hold one movable block of `order`.
pub(crate) struct Arena<'s, 'a, 'm, P: Platform> {
    pub system: &'s mut System<'a, 'm, P>,
    table_chunks: [*mut u32; MAX_CHUNKS],
    order: Order,
    slots: u32,
    /// Incremented by every fill, so that stale data from an earlier fill fails the check.
    generation: u32,
}

impl<'s, 'a, 'm, P: Platform> Arena<'s, 'a, 'm, P> {
    /// An empty arena for `size`, rounded up to whole blocks. Its table is never freed.
    pub fn new(
        system: &'s mut System<'a, 'm, P>,
        size: Size,
        order: Order,
    ) -> Result<Self, Failure> {
        let slots = u32::try_from(size.0.div_ceil(order.bytes() as u64))
            .map_err(|_| Failure::OutOfMemory)?;
        let mut table_chunks = [core::ptr::null_mut(); MAX_CHUNKS];
        let needed = slots.div_ceil(SLOTS_PER_CHUNK) as usize;
        for chunk in table_chunks.get_mut(..needed).ok_or(Failure::OutOfMemory)? {
            let block = system.allocate(Order::PAGEBLOCK, Usage::Pinned)?;
            *chunk = system.pointer(block.frame);
        }
        let mut arena = Self { system, table_chunks, order, slots, generation: 0 };
        (0..slots).for_each(|slot| arena.set(slot, None));
        Ok(arena)
    }

    pub fn slots(&self) -> u32 {
        self.slots
    }

    pub fn pages(&self) -> u32 {
        self.slots * self.order.pages()
    }

    pub fn size(&self) -> Size {
        size_of_pages(self.pages())
    }

    /// Allocates every block, and stamps every page.
    pub fn fill(&mut self) -> Result<(), Failure> {
        self.generation += 1;
        self.each_slot(|arena, index| {
            let block =
                arena.system.allocate(arena.order, Usage::Movable(Mapping { owner: 0, index }))?;
            arena.set(index, Some(block.frame));
            for (frame, page) in arena.pages_of(index) {
                arena.write(frame, page);
            }
            Ok(())
        })
    }

    /// Checks every page that is allocated.
    pub fn check(&mut self) -> Result<(), Failure> {
        self.each_slot(|arena, slot| {
            arena.pages_of(slot).try_for_each(|(frame, page)| arena.read(frame, page))
        })
    }

    /// Frees the blocks for which `should_free` returns true.
    pub fn free(&mut self, mut should_free: impl FnMut() -> bool) -> Result<(), Failure> {
        self.each_slot(|arena, slot| {
            if let Some(frame) = arena.get(slot).filter(|_| should_free()) {
                arena.system.pages.free(Block { frame, order: arena.order })?;
                arena.set(slot, None);
            }
            Ok(())
        })
    }

    /// Checks one page of a full arena, and writes to it.
    pub fn visit(&mut self, page: u32) -> Result<(), Failure> {
        let first = self.get(page >> self.order.get()).expect("the arena is full");
        let frame = Frame(first.0 + page % self.order.pages());
        self.read(frame, page).map(|()| self.write(frame, page))
    }

    /// Handles compaction's request to move a block, and returns whether it was moved.
    pub fn relocate(&mut self, Move { mapping, from, to, .. }: Move) -> bool {
        let is_ours = self.get(mapping.index) == Some(from.frame);
        if is_ours {
            let source = self.system.pointer::<u8>(from.frame);
            let target = self.system.pointer(to.frame);
            // SAFETY: both blocks are allocated to this arena, and are different blocks of one
            // size.
            unsafe { source.copy_to_nonoverlapping(target, from.order.bytes()) };
            self.set(mapping.index, Some(to.frame));
        }
        is_ours
    }

    /// Calls `step` for every slot, and polls the driver once for each 2 MiB.
    fn each_slot(
        &mut self,
        mut step: impl FnMut(&mut Self, u32) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let slots_per_pageblock = (Order::PAGEBLOCK.pages() >> self.order.get()).max(1);
        for slot in 0..self.slots {
            if slot & (slots_per_pageblock - 1) == 0 {
                self.system.poll_driver();
            }
            step(self, slot)?;
        }
        Ok(())
    }

    /// Each frame of a slot, with its page number in the arena.
    fn pages_of(&self, slot: u32) -> impl Iterator<Item = (Frame, u32)> + use<P> {
        let first = self.get(slot);
        let pages = self.order.pages();
        first
            .into_iter()
            .flat_map(move |first| (0..pages).map(move |n| (Frame(first.0 + n), slot * pages + n)))
    }

    /// The value that is written to a page. The host discards only whole pages, so one word is
    /// enough to show whether a page was lost.
    fn stamp(&self, page: u32) -> u64 {
        u64::from(self.generation) << 32 | u64::from(page)
    }

    fn write(&self, frame: Frame, page: u32) {
        // SAFETY: the frame is allocated to this arena.
        unsafe { self.system.pointer::<u64>(frame).write_volatile(self.stamp(page)) };
    }

    fn read(&self, frame: Frame, page: u32) -> Result<(), Failure> {
        // SAFETY: the frame is allocated to this arena, and has been written.
        let found = unsafe { self.system.pointer::<u64>(frame).read_volatile() };
        let written = self.stamp(page);
        if found == written { Ok(()) } else { Err(Failure::WrongPage { frame, found, written }) }
    }

    fn entry(&self, slot: u32) -> *mut u32 {
        assert!(slot < self.slots);
        self.table_chunks[(slot / SLOTS_PER_CHUNK) as usize]
            .wrapping_add((slot % SLOTS_PER_CHUNK) as usize)
    }

    fn get(&self, slot: u32) -> Option<Frame> {
        // SAFETY: `entry` points into this arena's table, and `new` wrote every entry.
        Some(Frame(unsafe { self.entry(slot).read() })).filter(|frame| frame.0 != VACANT)
    }

    fn set(&mut self, slot: u32, frame: Option<Frame>) {
        // SAFETY: `entry` points into this arena's table.
        unsafe { self.entry(slot).write(frame.map_or(VACANT, |frame| frame.0)) };
    }
}
