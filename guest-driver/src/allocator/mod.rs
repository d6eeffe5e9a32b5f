//! The page allocator that a kernel shares between its CPUs and the balloon driver.

mod buddy;
mod compact;
mod error;
pub(crate) mod lend;
mod list;
mod map;
#[cfg(test)]
mod model;
mod shuffle;

use core::ops::Range;

use lock_api::{Mutex, MutexGuard, RawMutex};

use self::buddy::Buddy;
use self::compact::Step;
pub use self::compact::{Compaction, Move};
pub use self::error::{AllocError, FreeError, RegionError};
pub use self::map::{MAX_REGIONS, metadata_bytes};
pub use self::shuffle::Shuffle;
use crate::{Block, Frame, Order};

/// How an [`Allocator`] keeps its lists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The smallest block that is reported. Anything below [`Order::PAGEBLOCK`], the default, breaks
    /// up the host's huge pages.
    pub reporting_order: Order,
    /// Free pages that neither a report nor the balloon may take. The default is 1,024 (4 MiB).
    pub watermark: u32,
    /// Shuffling, which is off by default.
    pub shuffle: Option<Shuffle>,
}

impl Settings {
    /// The defaults, as a constant for a `static` allocator.
    pub const DEFAULT: Self =
        Self { reporting_order: Order::PAGEBLOCK, watermark: 1024, shuffle: None };
}

impl Default for Settings {
    fn default() -> Self {
        Self::DEFAULT
    }
}

/// A reverse mapping: who owns a movable block, and where the owner keeps it. Both numbers are the
/// kernel's to choose, such as a file's number and an offset in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Mapping {
    /// The owning object.
    pub owner: u32,
    /// The block's place in that object.
    pub index: u32,
}

/// Whether an allocation can be moved. The two kinds are kept in different pageblocks for as long as
/// memory allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Usage {
    /// It stays where it is until it is freed.
    Pinned,
    /// [`Allocator::compact`] may ask its owner to move it.
    Movable(Mapping),
}

/// Page counts at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// In all regions.
    pub total: u32,
    /// On the free lists.
    pub free: u32,
    /// Free, and known to the host as free.
    pub reported: u32,
    /// Free, in blocks that are large enough to report, and not yet reported.
    pub reportable: u32,
    /// Off the lists while the device works on a report.
    pub reporting: u32,
    /// In the balloon, or on their way in or out.
    pub ballooned: u32,
}

/// A buddy allocator of physical pages.
///
/// It never reads or writes the pages that it manages. `R` is the kernel's lock: if interrupt
/// handlers allocate, it must mask interrupts. The lock is never held while the device works or while
/// the kernel's own code runs.
pub struct Allocator<'m, R: RawMutex> {
    buddy: Mutex<R, Buddy<'m>>,
}

impl<'m, R: RawMutex> Allocator<'m, R> {
    /// An allocator with no memory yet.
    pub const fn new(settings: Settings) -> Self {
        Self { buddy: Mutex::new(Buddy::new(settings)) }
    }

    /// Adds free memory, at any time. `metadata` is [`metadata_bytes`] long, may hold anything, and
    /// must not lie in any region. Blocks do not merge from one region into the next.
    pub fn add_region(
        &self,
        frames: Range<Frame>,
        metadata: &'m mut [u8],
    ) -> Result<(), RegionError> {
        self.lock().add_region(frames, metadata)
    }

    /// Allocates a block. Its contents are unspecified, and a page may change until it is first
    /// written, because the host is free to drop it until then.
    #[inline]
    pub fn allocate(&self, order: Order, usage: Usage) -> Result<Block, AllocError> {
        let mut buddy = self.lock();
        buddy.allocate(order, usage).ok_or_else(|| buddy.loans.shortage(order))
    }

    /// Allocates a block if one is free just now, and never makes the balloon deflate. This is for
    /// a caller that can do without, such as one that falls back from a huge page to small ones.
    #[inline]
    pub fn try_allocate(&self, order: Order, usage: Usage) -> Option<Block> {
        self.lock().allocate(order, usage)
    }

    /// Allocates a block, and calls `wait` for as long as the only thing missing is memory that the
    /// device will give back. `wait` polls the driver, or yields to the CPU that does.
    ///
    /// Returns `None` when memory has really run out.
    pub fn allocate_or_wait(
        &self,
        order: Order,
        usage: Usage,
        mut wait: impl FnMut(),
    ) -> Option<Block> {
        loop {
            match self.allocate(order, usage) {
                Err(AllocError::WouldBlock) => wait(),
                outcome => return outcome.ok(),
            }
        }
    }

    /// Frees a block that was allocated with the same frame and order.
    #[inline]
    pub fn free(&self, block: Block) -> Result<(), FreeError> {
        self.lock().free(block)
    }

    /// Pins an allocated block, unpins it, or gives it another owner.
    ///
    /// Returns `false`, and changes nothing, while [`compact`](Self::compact) is asking its owner to
    /// move it. The owner can refuse that, and then try again.
    pub fn set_usage(&self, block: Block, usage: Usage) -> Result<bool, FreeError> {
        self.lock().set_usage(block, usage)
    }

    /// Changes [`Settings::watermark`], for a kernel that learns its size after making the allocator.
    pub fn set_watermark(&self, pages: u32) {
        let mut buddy = self.lock();
        buddy.settings.watermark = pages;
        buddy.loans.needs_poll = true;
    }

    /// Changes [`Settings::shuffle`], for a kernel that finds its entropy after making the allocator.
    /// Like adding a region, turning it on permutes all free memory while holding the lock.
    pub fn set_shuffle(&self, shuffle: Option<Shuffle>) {
        self.lock().set_shuffle(shuffle);
    }

    /// Empties the emptiest pageblocks into the fullest, in at most `steps` steps of bounded cost.
    ///
    /// For each block, `owner` is called without the lock. It returns `true` once it has copied the
    /// block and switched to the copy; the allocator then frees the old one. It returns `false` if
    /// the block is busy, or if its index does not hold [`Move::from`] because another CPU has just
    /// freed or allocated it. A pageblock with a busy block is set aside until a call has
    /// [finished](Compaction::finished), and the calls after that try it again.
    ///
    /// A kernel that [poisons](crate::Config::poison) free pages has `owner` poison the block that
    /// it leaves.
    pub fn compact(&self, steps: u32, mut owner: impl FnMut(Move) -> bool) -> Compaction {
        let mut outcome = Compaction::default();
        for _ in 0..steps {
            let step = self.lock().begin_move();
            match step {
                Step::Ask(request) => {
                    let moved = owner(request);
                    self.lock().end_move(request, moved);
                    if moved {
                        outcome.moved = outcome.moved.saturating_add(request.from.order.pages());
                    } else {
                        outcome.refused += 1;
                    }
                }
                Step::Skipped => {}
                Step::Finished => return Compaction { finished: true, ..outcome },
            }
        }
        outcome
    }

    /// Whether something has happened since the last [`Balloon::poll`](crate::Balloon::poll) that
    /// the driver should see: a block became reportable, or an allocation is waiting.
    pub fn needs_poll(&self) -> bool {
        self.lock().loans.needs_poll
    }

    /// Where the pages are.
    pub fn counts(&self) -> Counts {
        let buddy = self.lock();
        Counts {
            total: buddy.total,
            free: buddy.free,
            reported: buddy.reported,
            reportable: buddy.reportable,
            reporting: buddy.loans.reporting,
            ballooned: buddy.loans.ballooned,
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, R, Buddy<'m>> {
        self.buddy.lock()
    }
}
