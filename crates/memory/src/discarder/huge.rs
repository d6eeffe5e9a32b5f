//! Splitting transparent huge pages, and getting them back. A failure here costs speed or memory but
//! no data, and nothing better can be done about it, so errors are not passed on.

use std::sync::LazyLock;

use ebb_metrics::Method;

use super::Discarder;
use super::balloon::GRACE;
use crate::advise::{Hint, Shredder};
use crate::pages::{BLOCK_PAGES, Block, Run};
use crate::{BLOCK_SIZE, Backing, GuestRam, Options, Page};

impl Discarder {
    fn uses_thp(&self) -> bool {
        self.ram.options().backing == Backing::Thp && crate::host::has_thp()
    }

    pub(super) fn set_fenced(&mut self, block: Block, fenced: bool) {
        if !self.uses_thp()
            || std::mem::replace(&mut self.ledger.entry(block).fenced, fenced) == fenced
        {
            return;
        }
        // Whatever the guest touches behind the fence comes as small pages, in the block's neighbours
        // too, and none of them could be made whole while it stood.
        let section = self.fence.set(&self.ram, block, fenced);
        for block in section.map(Block) {
            if self.ram.has_block(block) {
                self.mend_later(block);
            }
        }
    }

    /// Whether a block that has `resident` pages may be on small ones.
    pub(super) fn is_split(&mut self, block: Block, resident: usize) -> bool {
        if self.uses_thp() && self.ledger.entry(block).was_lazy && resident > 0 {
            let is_small = self.ram.has_small_pages(self.ram.block_run(block));
            self.ledger.entry(block).split |= is_small.unwrap_or(resident < BLOCK_PAGES);
        }
        self.ledger.entry(block).split
    }

    /// Splits a block's huge page before `part` is discarded. Without this the part leaves the
    /// resident size, but the kernel frees none of it until it is short of memory.
    pub(super) fn split(&mut self, block: Block, part: Run) {
        if self.uses_thp() {
            let _ = self.ram.hint(Page(part.start).into(), Hint::Cold);
            self.ledger.entry(block).split = true;
        }
    }

    /// Makes sure that a block which has just been discarded whole will come back as a huge page.
    ///
    /// A kernel without `CONFIG_PT_RECLAIM` keeps the emptied page table, and with it the block
    /// refaults 4 KiB at a time for good. Collapsing replaces the table, but needs a page to start from.
    pub(super) fn restore_discarded(&mut self, block: Block) {
        if !self.ledger.entry(block).split || self.fence.covers(block) {
            return;
        }
        self.ledger.entry(block).split = false;
        if !kernel_frees_page_tables() {
            let run = self.ram.block_run(block);
            let _ = self.ram.hint(Page(run.start).into(), Hint::Populate);
            let _ = self.ram.hint(run, Hint::Collapse);
            self.shredder.shred(&self.ram, &[run], Method::DontNeed, |_, _| {});
        }
    }

    /// Gives a block that the guest has whole again its huge page back. That makes all of it resident,
    /// so a block that is and was mostly empty is left to khugepaged, as is any on a tight host.
    pub(super) fn restore_in_use(&mut self, block: Block) {
        let (entry, run) = (*self.ledger.entry(block), self.ram.block_run(block));
        if entry.split
            && (entry.was_dense || self.ram.presence(block).is_dense(run))
            && self.lazy.host_has_room(self.clock)
            && self.ram.hint(run, Hint::Collapse).is_ok()
        {
            let entry = self.ledger.entry(block);
            (entry.split, entry.was_dense) = (false, false);
        }
    }

    /// Notes that a block may have been split, and has it looked at once its grace has run out.
    pub(super) fn mend_later(&mut self, block: Block) {
        if self.uses_thp() {
            self.ledger.entry(block).split = true;
            self.ledger.settle_at(block, self.clock + GRACE);
        }
    }
}

/// Tries it once, on a block of its own: small pages, a whole discard, and then a fault.
fn kernel_frees_page_tables() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        let options = Options { size: BLOCK_SIZE, backing: Backing::Small, ..Options::default() };
        GuestRam::new(options).is_ok_and(|ram| {
            let (run, first) = (ram.block_run(Block(0)), Page(0).into());
            let _ = ram.hint(first, Hint::Populate).and(ram.hint(run, Hint::HugePages));
            Shredder::new().shred(&ram, &[run], Method::DontNeed, |_, _| {});
            ram.hint(first, Hint::Populate).is_ok()
                && ram.presence(Block(0)).count(run) == BLOCK_PAGES
        })
    });
    *ANSWER
}
