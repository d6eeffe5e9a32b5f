//! Splitting and collapsing transparent huge pages. A failure costs speed or memory but no data,
//! and has no remedy, so errors are ignored.

use std::sync::LazyLock;

use super::Discarder;
use super::balloon::GRACE_PERIOD;
use super::ranges::RangeDiscarder;
use crate::hint::Hint;
use crate::pages::{BLOCK_PAGES, Block, Run};
use crate::{BLOCK_SIZE, Backing, GuestRam, Method, Options, Page};

impl Discarder {
    /// Forbids huge pages in a block, or allows them again. The block's section is marked
    /// `MADV_NOHUGEPAGE` for as long as any of its blocks forbids them.
    pub(super) fn forbid_huge_pages(&mut self, block: Block, forbids_huge_pages: bool) {
        if !self.ram.kind(block).uses_thp() {
            return;
        }
        let entry = self.ledger.entry(block);
        if entry.forbids_huge_pages == forbids_huge_pages {
            return;
        }
        entry.forbids_huge_pages = forbids_huge_pages;
        // While huge pages are forbidden, every block of the section faults in as small pages.
        let section = self.no_huge_pages.set(&self.ram, block, forbids_huge_pages);
        for block in section.map(Block) {
            if !self.ram.has_block(block) {
                continue;
            }
            if forbids_huge_pages {
                self.ledger.entry(block).split = true;
            } else {
                self.schedule_collapse(block);
            }
        }
        if self.no_huge_pages.covered_blocks() > 0 {
            self.refill.start(self.clock);
        } else {
            self.refill.stop();
        }
    }

    /// Allows huge pages again in a block that has no page in memory, in swap or in the balloon.
    pub(super) fn allow_huge_pages_if_empty(&mut self, block: Block) {
        let entry = *self.ledger.entry(block);
        if entry.forbids_huge_pages
            && entry.ballooned == 0
            && self.ram.is_unpopulated(self.ram.block_run(block))
        {
            self.forbid_huge_pages(block, false);
        }
    }

    /// Schedules a check of each block that the guest may have refilled with small pages.
    pub(super) fn check_for_refills(&mut self) {
        if !self.refill.poll(self.clock, self.no_huge_pages.covered_blocks()) {
            return;
        }
        for block in self.no_huge_pages.blocks().filter(|&block| self.ram.has_block(block)) {
            let entry = self.ledger.entry(block);
            if entry.ballooned == 0 && (entry.split || entry.forbids_huge_pages) {
                self.ledger.defer(block, self.clock + GRACE_PERIOD);
            }
        }
    }

    /// Whether a block with `resident` resident pages may be mapped as 4 KiB pages.
    pub(super) fn is_split(&mut self, block: Block, resident: usize) -> bool {
        if self.ram.kind(block).uses_thp() && self.ledger.entry(block).was_lazy && resident > 0 {
            let is_small = self.ram.has_small_pages(self.ram.block_run(block));
            self.ledger.entry(block).split |= is_small.unwrap_or(resident < BLOCK_PAGES);
        }
        self.ledger.entry(block).split
    }

    /// Splits a block's huge page before `part` is discarded. Otherwise RSS falls, but the kernel
    /// defers the split, and frees nothing until it is under memory pressure.
    pub(super) fn split(&mut self, block: Block, part: Run) {
        if self.ram.kind(block).uses_thp() {
            let _ = self.ram.hint(Page(part.start).into(), Hint::Cold);
            self.ledger.entry(block).split = true;
        }
    }

    /// Makes sure that a block which has just been discarded whole will come back as a huge page.
    ///
    /// A kernel without `CONFIG_PT_RECLAIM` keeps the empty page table, so the block would fault in
    /// as 4 KiB pages from then on. `MADV_COLLAPSE` replaces the table, but needs at least one
    /// resident page.
    pub(super) fn reset_page_table(&mut self, block: Block) {
        let is_covered = self.no_huge_pages.covers(block);
        let was_split = std::mem::replace(&mut self.ledger.entry(block).split, is_covered);
        if was_split && !is_covered && !kernel_frees_page_tables() {
            let run = self.ram.block_run(block);
            let _ = self.ram.hint(Page(run.start).into(), Hint::Populate);
            let _ = self.ram.hint(run, Hint::Collapse);
            self.range_discarder.discard_ranges(&self.ram, &[run], Method::DontNeed, |_, _| {});
        }
    }

    /// Collapses a split block that has no page in the balloon, provided that this does not
    /// repopulate memory which the guest has given up. So a block that was partly discarded must be
    /// fully resident again first. A block that was split for another reason must be half resident.
    /// Nothing is collapsed while the host is short of memory.
    pub(super) fn collapse_if_refilled(&mut self, block: Block) {
        let entry = *self.ledger.entry(block);
        let run = self.ram.block_run(block);
        if !entry.split && !entry.forbids_huge_pages {
            return;
        }
        let mincore = self.ram.mincore_block(block);
        match mincore.count(run) {
            0 => return self.allow_huge_pages_if_empty(block),
            all if all == run.pages().len() => self.forbid_huge_pages(block, false),
            _ if entry.forbids_huge_pages => return,
            _ => {}
        }
        if mincore.is_dense(run) && self.lazy.host_has_spare_memory(self.clock) {
            self.ledger.entry(block).split = !self.collapse(block);
        }
    }

    /// Calls `MADV_COLLAPSE` on a block, and returns whether it has a huge page afterwards.
    fn collapse(&self, block: Block) -> bool {
        let run = self.ram.block_run(block);
        let is_covered = self.no_huge_pages.covers(block);
        // `MADV_NOHUGEPAGE` on the block's section prevents a collapse, so it is lifted for the
        // call. Putting it back does not split the new huge page.
        if is_covered {
            let _ = self.ram.hint(run, Hint::HugePages);
        }
        let is_huge = self.ram.hint(run, Hint::Collapse).is_ok();
        if is_covered {
            let _ = self.ram.hint(run, Hint::NoHugePages);
        }
        is_huge
    }

    /// Notes that a block may have been split, and schedules a collapse for the end of its grace
    /// period.
    pub(super) fn schedule_collapse(&mut self, block: Block) {
        if self.ram.kind(block).uses_thp() {
            self.ledger.entry(block).split = true;
            self.ledger.defer(block, self.clock + GRACE_PERIOD);
        }
    }
}

/// Probes for `CONFIG_PT_RECLAIM`: maps a small page, discards the whole block, and faults it in
/// again.
fn kernel_frees_page_tables() -> bool {
    static RESULT: LazyLock<bool> = LazyLock::new(|| {
        let options = Options { size: BLOCK_SIZE, backing: Backing::Small, ..Options::default() };
        GuestRam::new(options).is_ok_and(|ram| {
            let run = ram.block_run(Block(0));
            let first = Page(0).into();
            let _ = ram.hint(first, Hint::Populate).and(ram.hint(run, Hint::HugePages));
            RangeDiscarder::new().discard_ranges(&ram, &[run], Method::DontNeed, |_, _| {});
            ram.hint(first, Hint::Populate).is_ok()
                && ram.mincore_block(Block(0)).count(run) == BLOCK_PAGES
        })
    });
    *RESULT
}
