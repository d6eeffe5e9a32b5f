//! The driver's view of the kernel: its allocator, and how to reach the pages in it.

use core::slice;

use lock_api::RawMutex;

use super::Config;
use crate::allocator::isolate::{BATCH, Batch};
use crate::{Allocator, Block};

pub(super) struct Guest<'a, 'm, R: RawMutex> {
    pub allocator: &'a Allocator<'m, R>,
    pub config: Config,
    pub direct_map: usize,
}

impl<R: RawMutex> Guest<'_, '_, R> {
    fn start(&self, block: Block) -> *mut u8 {
        let offset = usize::try_from(block.frame.address()).expect("every region is mapped");
        core::ptr::with_exposed_provenance_mut(self.direct_map.wrapping_add(offset))
    }

    /// The memory of each block of a batch, followed by empty slices.
    ///
    /// # Safety
    ///
    /// The batch must be isolated from the free lists, and no other slice of it may be alive.
    #[expect(clippy::mut_from_ref, reason = "the batch lists the blocks but does not contain them")]
    pub unsafe fn buffers<'b>(&self, batch: &'b Batch) -> [&'b mut [u8]; BATCH] {
        core::array::from_fn(|index| match batch.blocks().get(index) {
            // SAFETY: the caller of `Balloon::new` guarantees that the block is mapped here, and an
            // isolated block has no other user.
            Some(&block) => unsafe {
                slice::from_raw_parts_mut(self.start(block), block.order.bytes())
            },
            None => &mut [],
        })
    }

    /// Frees deflated blocks. The device need not preserve ballooned pages, so they are poisoned
    /// again.
    pub fn free_deflated(&self, batch: &Batch) {
        if let Some(poison) = self.config.poison {
            // SAFETY: the batch is isolated until `end_deflation` below.
            for buffer in unsafe { self.buffers(batch) } {
                buffer.as_chunks_mut().0.fill(poison.to_le_bytes());
            }
        }
        self.allocator.lock().end_deflation(batch);
    }
}
