//! A workload's memory: numbered blocks whose every page carries a stamp that can be checked.

use ebb_guest_driver::{Block, Frame, Mapping, Move, Order, Usage};
use ebb_units::Size;

use crate::system::size_of_pages;
use crate::{Failure, Platform, System};

/// The table of frames is kept in pageblocks of this many slots.
const SLOTS_PER_SHELF: u32 = Order::PAGEBLOCK.pages() * 1024;
/// Enough for 1 TiB of single pages.
const MAX_SHELVES: usize = 512;
const VACANT: u32 = u32::MAX;

pub(crate) struct Arena<'s, 'a, 'm, P: Platform> {
    pub system: &'s mut System<'a, 'm, P>,
    shelves: [*mut u32; MAX_SHELVES],
    order: Order,
    slots: u32,
    /// Changes with every fill, so that what an earlier one left does not pass for this one's.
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
        let mut shelves = [core::ptr::null_mut(); MAX_SHELVES];
        let needed = slots.div_ceil(SLOTS_PER_SHELF) as usize;
        for shelf in shelves.get_mut(..needed).ok_or(Failure::OutOfMemory)? {
            let block = system.allocate(Order::PAGEBLOCK, Usage::Pinned)?;
            *shelf = system.pointer(block.frame);
        }
        let mut arena = Self { system, shelves, order, slots, generation: 0 };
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

    /// Frees the blocks that `doomed` picks.
    pub fn free(&mut self, mut doomed: impl FnMut() -> bool) -> Result<(), Failure> {
        self.each_slot(|arena, slot| {
            if let Some(frame) = arena.get(slot).filter(|_| doomed()) {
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

    /// Answers the allocator's request to move a block.
    pub fn relocate(&mut self, Move { mapping, from, to, .. }: Move) -> bool {
        let is_ours = self.get(mapping.index) == Some(from.frame);
        if is_ours {
            let (source, target) =
                (self.system.pointer::<u8>(from.frame), self.system.pointer(to.frame));
            // SAFETY: both blocks are allocated to this arena, and are different blocks of one size.
            unsafe { source.copy_to_nonoverlapping(target, from.order.bytes()) };
            self.set(mapping.index, Some(to.frame));
        }
        is_ours
    }

    fn each_slot(
        &mut self,
        mut step: impl FnMut(&mut Self, u32) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let slots_per_pageblock = (Order::PAGEBLOCK.pages() >> self.order.get()).max(1);
        for slot in 0..self.slots {
            if slot & (slots_per_pageblock - 1) == 0 {
                self.system.tend();
            }
            step(self, slot)?;
        }
        Ok(())
    }

    /// Each frame of a slot, with its page number in the arena.
    fn pages_of(&self, slot: u32) -> impl Iterator<Item = (Frame, u32)> + use<P> {
        let (first, pages) = (self.get(slot), self.order.pages());
        first
            .into_iter()
            .flat_map(move |first| (0..pages).map(move |n| (Frame(first.0 + n), slot * pages + n)))
    }

    /// The host takes or leaves a page whole, so one word shows whether it was lost.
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
        self.shelves[(slot / SLOTS_PER_SHELF) as usize]
            .wrapping_add((slot % SLOTS_PER_SHELF) as usize)
    }

    fn get(&self, slot: u32) -> Option<Frame> {
        // SAFETY: `entry` points into a shelf of this arena, and `new` wrote every entry.
        Some(Frame(unsafe { self.entry(slot).read() })).filter(|frame| frame.0 != VACANT)
    }

    fn set(&mut self, slot: u32, frame: Option<Frame>) {
        // SAFETY: `entry` points into a shelf of this arena.
        unsafe { self.entry(slot).write(frame.map_or(VACANT, |frame| frame.0)) };
    }
}
