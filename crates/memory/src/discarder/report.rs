//! Discarding memory from free page reporting. The guest may reuse the pages as soon as the request
//! completes, so every destructive operation happens before these functions return.

use std::time::Instant;

use vm_memory::GuestAddress;

use super::{Batch, Discarder};
use crate::pages::{BLOCK_PAGES, Run, bytes, merge};
use crate::residency::Mincore;
use crate::{Advice, Skip, Source};

/// `mincore` is called on this many pages at once. One call for each block would slow a report
/// measurably.
const PAGES_PER_MINCORE: usize = 32 * BLOCK_PAGES;

impl Discarder {
    /// Discards the whole pages of RAM in `ranges`, each of which is an address and a length.
    pub fn report(&mut self, ranges: &[(GuestAddress, u32)], now: Instant) {
        let now = self.advance_clock(now);
        let options = *self.ram.options();
        let mut batch = Batch::default();
        let mut to_restore = Vec::new();
        let mut not_resident = 0;

        let mut mincore = Mincore::default();
        // Each reported run is handled a block at a time. `end` is the end of the whole run, up to
        // which one `mincore` call may read ahead.
        let by_block =
            |reported: Run| reported.by_block().map(move |(block, run)| (block, run, reported.end));
        for (block, run, end) in self.validate_ranges(ranges).into_iter().flat_map(by_block) {
            let is_whole = run == self.ram.block_run(block);
            if !is_whole && !self.ram.kind(block).can_discard_pages() {
                self.count_skipped(Skip::PartialHugePage, run.bytes());
                continue;
            }
            if !mincore.covers(run) {
                let end = end.min(run.start + PAGES_PER_MINCORE);
                mincore = self.ram.mincore(Run { end, ..run });
            }
            let resident = mincore.count(run);
            not_resident += run.pages().len() - resident;

            let splits_huge_page = !is_whole && resident > 0 && self.ram.kind(block).uses_thp();
            if splits_huge_page {
                self.forbid_huge_pages(block, true);
            } else if is_whole && self.ledger.entry(block).ballooned == 0 {
                self.forbid_huge_pages(block, false);
            }
            // A split block that is reported whole can come back as a huge page.
            let needs_restoring = is_whole && self.is_split(block, resident);
            let is_lazy = match options.advice {
                // A split block is never freed lazily. Its pages would stay resident, and the guest
                // would seem to have refilled it.
                _ if needs_restoring || splits_huge_page => false,
                Advice::DontNeed => false,
                Advice::Free => {
                    self.lazy.record_lazy_free(block);
                    true
                }
                // A block that is not resident has not been used, so its report is not a repeat.
                Advice::Auto => {
                    is_whole
                        && resident > 0
                        && self.ram.kind(block).can_free_lazily()
                        && self.lazy.report(block, now)
                }
            };
            self.ledger.entry(block).was_lazy = is_lazy;
            if needs_restoring {
                to_restore.push(block);
            } else if splits_huge_page {
                self.split(block, run);
                // The rest of the block may follow in other requests.
                self.schedule_collapse(block);
            }
            batch.add(self.ram.kind(block).discard_method(is_lazy), run, resident);
        }

        self.count_skipped(Skip::NotResident, bytes(not_resident));
        self.discard(batch, Source::Report);
        to_restore.into_iter().for_each(|block| self.reset_page_table(block));
    }

    /// Counts a report without discarding it, because its pages must keep their poison value.
    pub fn report_poisoned(&mut self, ranges: &[(GuestAddress, u32)]) {
        let runs = self.validate_ranges(ranges);
        self.count_skipped(Skip::Poisoned, total_bytes(&runs));
    }

    /// Converts guest-supplied ranges to runs of RAM, and counts the reported, invalid and
    /// duplicate bytes.
    fn validate_ranges(&self, ranges: &[(GuestAddress, u32)]) -> Vec<Run> {
        let claimed = ranges.iter().map(|&(_, len)| u64::from(len)).sum();
        let runs = ranges.iter().flat_map(|&(start, len)| self.ram.runs_within(start, len.into()));
        let mut runs: Vec<_> = runs.collect();
        let valid = total_bytes(&runs);
        merge(&mut runs);

        self.totals.lock().add_reported(claimed);
        self.count_skipped(Skip::Invalid, claimed - valid);
        self.count_skipped(Skip::Duplicate, valid - total_bytes(&runs));
        runs
    }
}

fn total_bytes(runs: &[Run]) -> u64 {
    runs.iter().map(|run| run.bytes()).sum()
}
