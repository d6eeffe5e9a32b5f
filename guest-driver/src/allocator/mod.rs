//! The page allocator that a kernel shares between its CPUs and the balloon driver.

mod balloon_state;
mod buckets;
mod buddy;
mod compact;
mod error;
pub(crate) mod isolate;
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

/// The settings of an [`Allocator`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The smallest block that is reported. Anything below [`Order::PAGEBLOCK`], the default,
    /// breaks up the host's huge pages.
    pub reporting_order: Order,
    /// Free pages that neither a report nor the balloon may take. The default is 1,024 (4 MiB).
    pub watermark: u32,
    /// Free list randomisation, which is off by default.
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

/// Whether an allocation can be moved. The two kinds are kept in different pageblocks for as long
/// as memory allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Usage {
    /// The block stays where it is until it is freed.
    Pinned,
    /// [`Allocator::compact`] may ask the block's owner to move it.
    Movable(Mapping),
}

/// Page counts at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Pages in all regions.
    pub total: u32,
    /// Pages on the free lists.
    pub free: u32,
    /// Free pages that have been reported to the host.
    pub reported: u32,
    /// Unreported free pages in blocks that are large enough to report.
    pub reportable: u32,
    /// Pages that are isolated from the free lists for a report in flight.
    pub reporting: u32,
    /// Pages in the balloon, or in an inflate or deflate request.
    pub ballooned: u32,
}

/// A buddy allocator of physical pages.
///
/// It never reads or writes the pages that it manages. `R` is the kernel's lock: if interrupt
/// handlers allocate, it must mask interrupts. The lock is never held while waiting for the device
/// or calling back into the kernel.
pub struct Allocator<'m, R: RawMutex> {
    buddy: Mutex<R, Buddy<'m>>,
}

impl<'m, R: RawMutex> Allocator<'m, R> {
    /// An allocator with no memory yet.
    pub const fn new(settings: Settings) -> Self {
        Self { buddy: Mutex::new(Buddy::new(settings)) }
    }

    /// Adds a region of free memory, at any time. `metadata` must be at least [`metadata_bytes`]
    /// long and must not lie in any region; its contents do not matter. Blocks do not merge across
    /// regions.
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
        buddy.allocate(order, usage).ok_or_else(|| buddy.balloon_state.allocation_failed(order))
    }

    /// Allocates a block if one is free now, and never makes the balloon deflate. This is for a
    /// caller that has a fallback, such as using small pages instead of a huge page.
    #[inline]
    pub fn try_allocate(&self, order: Order, usage: Usage) -> Option<Block> {
        self.lock().allocate(order, usage)
    }

    /// Allocates a block, calling `wait` and retrying for as long as the allocation fails with
    /// [`AllocError::WouldBlock`]. `wait` must poll the driver, or yield to the CPU that does.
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
    /// Returns `false`, and changes nothing, while [`compact`](Self::compact) is asking its owner
    /// to move it. The owner can refuse the move, and then call this again.
    pub fn set_usage(&self, block: Block, usage: Usage) -> Result<bool, FreeError> {
        self.lock().set_usage(block, usage)
    }

    /// Changes [`Settings::watermark`], for a kernel that learns its size after making the
    /// allocator.
    pub fn set_watermark(&self, pages: u32) {
        let mut buddy = self.lock();
        buddy.settings.watermark = pages;
        buddy.balloon_state.needs_poll = true;
    }

    /// Changes [`Settings::shuffle`], for a kernel that finds its entropy after making the
    /// allocator. Like adding a region, turning it on permutes all free memory while holding the
    /// lock.
    pub fn set_shuffle(&self, shuffle: Option<Shuffle>) {
        self.lock().set_shuffle(shuffle);
    }

    /// Empties the emptiest pageblocks into the fullest, in at most `steps` steps of bounded cost.
    ///
    /// For each block, `owner` is called without the lock held. It returns `true` once it has
    /// copied the block and switched to the copy; the allocator then frees the old block. It
    /// returns `false` if the block is busy, or if its index does not map to [`Move::from`] because
    /// another CPU has just freed or allocated it. A pageblock with a busy block is skipped until a
    /// call has [finished](Compaction::finished) the round, and later calls retry it.
    ///
    /// If the kernel [poisons](crate::Config::poison) free pages, `owner` must poison the old
    /// block.
    pub fn compact(&self, steps: u32, mut owner: impl FnMut(Move) -> bool) -> Compaction {
        let mut outcome = Compaction::default();
        for _ in 0..steps {
            let step = self.lock().begin_move();
            match step {
                Step::Migrate(request) => {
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
        self.lock().balloon_state.needs_poll
    }

    /// Returns the current page counts.
    pub fn counts(&self) -> Counts {
        let buddy = self.lock();
        Counts {
            total: buddy.total,
            free: buddy.free,
            reported: buddy.reported,
            reportable: buddy.reportable,
            reporting: buddy.balloon_state.reporting,
            ballooned: buddy.balloon_state.ballooned,
        }
    }

    #[inline]
    pub(crate) fn lock(&self) -> MutexGuard<'_, R, Buddy<'m>> {
        self.buddy.lock()
    }
}
