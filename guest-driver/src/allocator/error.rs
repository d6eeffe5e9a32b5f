use crate::{Frame, Order};

/// Why an allocation failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum AllocError {
    /// The device has memory that will come back: blocks are out being reported, or the balloon is
    /// about to deflate. Let [`Balloon::poll`](crate::Balloon::poll) run, then try again.
    #[error("free memory is with the balloon device; poll the driver and try again")]
    WouldBlock,
    /// No block of that size is free, and none is on its way back.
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
        /// The frame given.
        frame: Frame,
        /// The order that it was allocated with.
        allocated: Order,
        /// The order given.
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
        /// Bytes needed.
        needed: usize,
        /// Bytes given.
        given: usize,
    },
}
