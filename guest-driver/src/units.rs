//! Page frame numbers, allocation orders and blocks.

use core::fmt;

/// Bytes in a page. The balloon protocol fixes this at 4 KiB on every architecture.
pub const PAGE_SIZE: usize = 4096;

/// A page frame number (PFN). As in the balloon protocol it has 32 bits, which cover 16 TiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Frame(pub u32);

impl Frame {
    /// The frame that holds a physical address, if that is below 16 TiB.
    pub fn containing(address: u64) -> Option<Self> {
        u32::try_from(address / PAGE_SIZE as u64).ok().map(Self)
    }

    /// The physical address of the frame's first byte.
    pub const fn address(self) -> u64 {
        self.0 as u64 * PAGE_SIZE as u64
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The size of a block: order `n` is 2ⁿ pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Order(pub(crate) u8);

impl Order {
    /// One page, 4 KiB.
    pub const PAGE: Self = Self(0);
    /// A pageblock, 2 MiB: the size of a huge page on the host.
    pub const PAGEBLOCK: Self = Self(9);
    /// The largest block, 4 MiB.
    pub const MAX: Self = Self(10);

    pub(crate) const COUNT: usize = Self::MAX.0 as usize + 1;

    /// Order `n`, if that is at most [`Order::MAX`].
    pub const fn new(n: u8) -> Option<Self> {
        if n <= Self::MAX.0 { Some(Self(n)) } else { None }
    }

    /// The order as a number.
    pub const fn get(self) -> u8 {
        self.0
    }

    /// Pages in a block of this order.
    pub const fn pages(self) -> u32 {
        1 << self.0
    }

    /// Bytes in a block of this order.
    pub const fn bytes(self) -> usize {
        PAGE_SIZE << self.0
    }

    pub(crate) const fn index(self) -> usize {
        self.0 as usize
    }

    pub(crate) fn up_to(self, last: Self) -> impl DoubleEndedIterator<Item = Self> {
        (self.0..last.0 + 1).map(Self)
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A run of pages that starts at a multiple of its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Block {
    /// The block's first page frame.
    pub frame: Frame,
    /// The block's size, as a power of two pages.
    pub order: Order,
}

impl Block {
    pub(crate) const fn at(frame: u32, order: Order) -> Self {
        Self { frame: Frame(frame), order }
    }

    /// The other half of the next larger block.
    pub(crate) const fn buddy(self) -> Self {
        Self::at(self.frame.0 ^ self.order.pages(), self.order)
    }

    /// The block that this one forms with its buddy.
    pub(crate) const fn parent(self) -> Self {
        Self::at(self.frame.0 & !self.order.pages(), Order(self.order.0 + 1))
    }
}
