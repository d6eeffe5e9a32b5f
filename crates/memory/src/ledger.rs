//! The ledger of ballooned memory: which pages the balloon holds, by block.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zerocopy::FromZeros;

use crate::Page;
use crate::millis::Millis;
use crate::pages::{BLOCK_PAGES, Block, Run, merge};
use crate::zeroed::zeroed;

/// One bit for each page. Only the ledger writes it; the fault handler reads it without a lock.
pub(crate) struct HeldPages(Box<[AtomicU64]>);

impl HeldPages {
    pub fn contains(&self, page: Page) -> bool {
        self.0[page.0 / 64].load(Relaxed) & 1 << (page.0 % 64) != 0
    }

    /// Returns whether that changed anything.
    fn set(&self, page: Page, held: bool) -> bool {
        let changes = self.contains(page) != held;
        if changes {
            let word = &self.0[page.0 / 64];
            word.store(word.load(Relaxed) ^ 1 << (page.0 % 64), Relaxed);
        }
        changes
    }
}

#[derive(Clone, Copy, FromZeros)]
pub(crate) struct Entry {
    /// Pages in the balloon.
    pub held: u16,
    /// Pages added to the balloon since the block was last discarded from.
    pub newly_held: u16,
    /// The host may be mapping the block as 4 KiB pages.
    pub split: bool,
    /// The block's last report used `MADV_FREE`, so host reclaim may have split it since.
    pub was_lazy: bool,
    /// A part of the block has been discarded, and must stay so. The block is counted in its section of the
    /// [`NoHugePageRanges`](crate::no_huge_pages::NoHugePageRanges).
    pub forbids_huge_pages: bool,
    queued: bool,
}

pub(crate) struct Ledger {
    pages: Arc<HeldPages>,
    entries: Box<[Entry]>,
    /// Blocks to process again, each at most once, with the time when that is due.
    unsettled: VecDeque<(Millis, Block)>,
    held: usize,
}

impl Ledger {
    pub fn new(blocks: usize) -> Self {
        Self {
            pages: Arc::new(HeldPages(zeroed(blocks * BLOCK_PAGES / 64))),
            entries: zeroed(blocks),
            unsettled: VecDeque::new(),
            held: 0,
        }
    }

    pub fn pages(&self) -> Arc<HeldPages> {
        Arc::clone(&self.pages)
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn entry(&mut self, block: Block) -> &mut Entry {
        &mut self.entries[block.0]
    }

    /// Returns `false` if the balloon holds the page already.
    pub fn insert(&mut self, page: Page) -> bool {
        let changed = self.pages.set(page, true);
        if changed {
            self.held += 1;
            let entry = self.entry(page.block());
            entry.held += 1;
            entry.newly_held += 1;
        }
        changed
    }

    /// Returns `false` if the balloon does not hold the page.
    pub fn remove(&mut self, page: Page) -> bool {
        let changed = self.pages.set(page, false);
        if changed {
            self.held -= 1;
            let entry = self.entry(page.block());
            entry.held -= 1;
            entry.newly_held = entry.newly_held.min(entry.held);
        }
        changed
    }

    /// Takes all of a block's pages out of the balloon.
    pub fn clear(&mut self, block: Block) {
        let words = &self.pages.0[block.first_page() / 64..][..BLOCK_PAGES / 64];
        words.iter().for_each(|word| word.store(0, Relaxed));
        let entry = &mut self.entries[block.0];
        self.held -= usize::from(entry.held);
        entry.held = 0;
        entry.newly_held = 0;
    }

    /// A bit for each of a block's pages, or `None` if the balloon holds none of them.
    pub fn bitmap(&self, block: Block) -> Option<[u64; BLOCK_PAGES / 64]> {
        let words = &self.pages.0[block.first_page() / 64..];
        (self.entries[block.0].held > 0)
            .then(|| std::array::from_fn(|index| words[index].load(Relaxed)))
    }

    pub fn held_runs(&self, block: Block) -> Vec<Run> {
        let pages = (block.first_page()..block.first_page() + BLOCK_PAGES).map(Page);
        let mut runs = pages.filter(|&page| self.pages.contains(page)).map(Run::from).collect();
        merge(&mut runs);
        runs
    }

    /// Queues a block for processing at `due`. An already queued block keeps its earlier time.
    /// `due` must not decrease between calls.
    pub fn settle_at(&mut self, block: Block, due: Millis) {
        if !std::mem::replace(&mut self.entry(block).queued, true) {
            self.unsettled.push_back((due, block));
        }
    }

    pub fn next_due(&self) -> Option<Millis> {
        self.unsettled.front().map(|&(due, _)| due)
    }

    pub fn pop_due(&mut self, now: Millis) -> Option<Block> {
        let (_, block) = self.unsettled.pop_front_if(|(due, _)| *due <= now)?;
        self.entry(block).queued = false;
        Some(block)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_ledger_takes_under_64_kib_per_gib_at_its_fullest() {
        // One block past a power of two is the worst case for a queue that doubles.
        let blocks = 8 * 512 + 1;
        let mut ledger = Ledger::new(blocks);
        for block in (0..blocks).chain(0..blocks).map(Block) {
            ledger.insert(Page(block.first_page()));
            ledger.settle_at(block, 0);
        }
        let bytes = size_of_val(&*ledger.pages.0)
            + size_of_val(&*ledger.entries)
            + ledger.unsettled.capacity() * size_of::<(Millis, Block)>()
            + blocks * size_of::<crate::lazy::History>();
        assert!(bytes / 8 <= 64 << 10, "{} bytes per GiB", bytes / 8);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 64,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_ledger_matches_a_set(steps in prop::collection::vec((0..1024usize, 0..100u8), 0..2000)) {
            let (mut ledger, mut model) = (Ledger::new(2), BTreeSet::new());
            for (page, kind) in steps {
                match kind {
                    0 => {
                        ledger.clear(Page(page).block());
                        model.retain(|other| other / BLOCK_PAGES != page / BLOCK_PAGES);
                    }
                    1..40 => prop_assert_eq!(ledger.remove(Page(page)), model.remove(&page)),
                    _ => prop_assert_eq!(ledger.insert(Page(page)), model.insert(page)),
                }
            }
            let runs = [0, 1].map(|block| ledger.held_runs(Block(block))).concat();
            prop_assert!(runs.into_iter().flat_map(Run::pages).eq(model.iter().copied()));
            prop_assert_eq!(ledger.held(), model.len());
            prop_assert_eq!(usize::from(ledger.entry(Block(0)).held), model.range(..512).count());
        }
    }
}
