//! The allocator's errors.

use crate::{Frame, Order};

/// Why an allocation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AllocError {
    /// Memory will become available: free blocks are isolated for a report in flight, or the
    /// balloon is about to deflate. Let [`Balloon::poll`](crate::Balloon::poll) run, then try
    /// again.
    #[error("free memory is with the balloon device; poll the driver and try again")]
    WouldBlock,
    /// No block of that size is free, and no report or deflation can supply one.
    #[error("out of memory")]
    OutOfMemory,
}

/// Why a block was not freed. The allocator is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FreeError {
    /// The frame is in no region.
    #[error("frame {0} is outside every region")]
    OutsideMemory(Frame),
    /// No allocation starts at the frame: it is free already, or lies inside a block.
    #[error("no allocation starts at frame {0}; it may have been freed already")]
    NotAllocated(Frame),
    /// The allocation at the frame has another size.
    #[error("frame {frame} was allocated with order {allocated}, not {given}")]
    WrongOrder {
        /// The frame that the caller passed.
        frame: Frame,
        /// The order that it was allocated with.
        allocated: Order,
        /// The order that the caller passed.
        given: Order,
    },
}

/// Why a region was not added. The allocator is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum RegionError {
    /// The range holds no frame.
    #[error("the region is empty")]
    Empty,
    /// The range shares frames with the region that starts at this frame.
    #[error("the region overlaps the one that starts at frame {0}")]
    Overlap(Frame),
    /// The allocator already has [`MAX_REGIONS`](crate::MAX_REGIONS) regions.
    #[error("the allocator takes at most {} regions", crate::MAX_REGIONS)]
    TooMany,
    /// The metadata is shorter than [`metadata_bytes`](crate::metadata_bytes) asks for.
    #[error("the region needs {needed} bytes of metadata, but was given {given}")]
    MetadataTooSmall {
        /// The size that the metadata must have, in bytes.
        needed: usize,
        /// The size of the caller's buffer, in bytes.
        given: usize,
    },
}
