//! Discarding ballooned memory. Pages arrive one at a time and in any order, but discarding part of
//! a 2 MiB block is slow and splits its huge page. So pages are held in the ledger, for up to a
//! grace period, until the rest of their block arrives.

use std::time::Instant;

use super::{Batch, Discarder};
use crate::millis::Millis;
use crate::pages::{Block, Run, bytes, merge};
use crate::{Page, Skip, Source};

/// How long to wait for a partly ballooned block to be fully inflated or fully deflated.
pub(super) const GRACE_PERIOD: Millis = 500;

/// When ballooned pages may be discarded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Timing {
    /// Only before the inflate request completes, since the guest may reuse pages without deflating
    /// first.
    AtOnce,
    /// At any time until the deflate request completes (`VIRTIO_BALLOON_F_MUST_TELL_HOST`).
    UntilDeflated,
}

impl Discarder {
    /// Empties the balloon without discarding anything more, and sets the timing for a new driver.
    pub fn reset_balloon(&mut self, timing: Timing, now: Instant) {
        self.deflate_all(now);
        self.timing = timing;
    }

    /// Bytes in the balloon.
    pub fn ballooned(&self) -> u64 {
        bytes(self.ledger.ballooned())
    }

    /// Adds pages to the balloon. Those that are not discarded here are left to
    /// [`Self::run_due_work`].
    pub fn inflate(&mut self, pages: impl Iterator<Item = Page>, now: Instant) {
        let due = self.advance_clock(now) + GRACE_PERIOD;
        let mut immediate = Vec::new();
        let mut duplicates = 0;
        for page in pages {
            let block = page.block();
            if !self.ledger.insert(page) {
                duplicates += 1;
            } else if self.timing == Timing::AtOnce {
                immediate.push(Run::from(page));
            } else if self.is_fully_ballooned(block) {
                self.full_blocks.push(block);
            } else {
                self.ledger.defer(block, due);
            }
        }
        self.count_skipped(Skip::Duplicate, bytes(duplicates));

        // Without `MUST_TELL_HOST`, the pages must be gone before the request completes.
        merge(&mut immediate);
        let parts: Vec<_> = immediate.into_iter().flat_map(Run::by_block).collect();
        for parts in parts.chunk_by(|(one, _), (other, _)| one == other) {
            let (block, _) = parts[0];
            let runs: Vec<_> = parts.iter().map(|&(_, run)| run).collect();
            if runs == [self.ram.block_run(block)] {
                self.discard_whole(vec![block]);
            } else {
                self.discard_part(block, &runs);
            }
        }
    }

    /// Takes pages out of the balloon. They will not be discarded after this.
    pub fn deflate(&mut self, pages: impl Iterator<Item = Page>, now: Instant) {
        let now = self.advance_clock(now);
        for page in pages {
            if self.ledger.remove(page) {
                self.after_deflation(page.block(), now);
            }
        }
    }

    /// Takes every page out of the balloon.
    pub fn deflate_all(&mut self, now: Instant) {
        let now = self.advance_clock(now);
        for block in (0..self.ram.blocks()).map(Block) {
            if self.ledger.ballooned() == 0 {
                break;
            }
            if self.ledger.entry(block).ballooned > 0 {
                self.ledger.clear(block);
                self.after_deflation(block, now);
            }
        }
    }

    fn after_deflation(&mut self, block: Block, now: Millis) {
        self.allow_huge_pages_if_empty(block);
        self.ledger.defer(block, now + GRACE_PERIOD);
    }

    fn is_fully_ballooned(&mut self, block: Block) -> bool {
        usize::from(self.ledger.entry(block).ballooned) == self.ram.block_run(block).pages().len()
    }

    /// Discards the blocks that have become fully ballooned, unless the guest has deflated a page
    /// of them since.
    pub(super) fn discard_full_blocks(&mut self) {
        let mut blocks = std::mem::take(&mut self.full_blocks);
        blocks.sort_unstable();
        blocks.dedup();
        blocks.retain(|&block| {
            self.timing == Timing::UntilDeflated && self.is_fully_ballooned(block)
        });
        self.discard_whole(blocks);
    }

    /// Does the deferred work for a block whose grace period has ended: discards its ballooned
    /// pages, or tries to restore its huge page if it has none.
    pub(super) fn run_deferred(&mut self, block: Block) {
        if self.ledger.entry(block).ballooned == 0 {
            self.collapse_if_refilled(block);
        } else if self.is_fully_ballooned(block) {
            // The block was discarded when it became fully ballooned, but its `MADV_NOHUGEPAGE`
            // range may have been lifted only since.
            if self.timing == Timing::UntilDeflated
                && self.ledger.entry(block).split
                && !self.no_huge_pages.covers(block)
            {
                self.discard_whole(vec![block]);
            }
        } else if self.timing == Timing::UntilDeflated {
            // This includes pages that were discarded earlier: if a part of the block was deflated,
            // a huge page fault may have brought all of it back.
            let runs = self.ledger.ballooned_runs(block);
            self.discard_part(block, &runs);
        } else {
            // Without `MUST_TELL_HOST`, the guest may be using the ballooned pages again, so
            // they must not be discarded this late.
            self.forbid_huge_pages(block, true);
        }
    }

    /// Discards fully ballooned blocks in one batch, and lets them come back as huge pages.
    fn discard_whole(&mut self, blocks: Vec<Block>) {
        let mut batch = Batch::default();
        for &block in &blocks {
            let run = self.ram.block_run(block);
            batch.add(
                self.ram.kind(block).discard_method(false),
                run,
                self.ram.mincore_block(block).count(run),
            );
            self.ledger.entry(block).newly_ballooned = 0;
        }
        self.discard(batch, Source::Balloon);
        for block in blocks {
            self.forbid_huge_pages(block, false);
            self.reset_page_table(block);
        }
    }

    /// Discards some ballooned runs of one block, which splits its huge page.
    fn discard_part(&mut self, block: Block, runs: &[Run]) {
        let newly_ballooned = std::mem::take(&mut self.ledger.entry(block).newly_ballooned);
        if !self.ram.kind(block).can_discard_pages() {
            return self.count_skipped(Skip::PartialHugePage, bytes(newly_ballooned.into()));
        }
        self.forbid_huge_pages(block, true);
        let mincore = self.ram.mincore_block(block);
        let mut batch = Batch::default();
        let method = self.ram.kind(block).discard_method(false);
        runs.iter().for_each(|&run| batch.add(method, run, mincore.count(run)));
        if let Some(&run) = runs.iter().find(|&&run| mincore.count(run) > 0) {
            self.split(block, run);
        }
        self.discard(batch, Source::Balloon);
    }
}
