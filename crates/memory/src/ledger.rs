//! The ledger: which pages are in the balloon, the state of each block's huge page, and which
//! blocks have deferred work.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use zerocopy::FromZeros;

use crate::Page;
use crate::millis::Millis;
use crate::pages::{BLOCK_PAGES, Block, Run, merge};
use crate::zeroed::zeroed;

/// One bit for each page of RAM, which is set while the page is in the balloon. Only the ledger
/// writes the bits, and the fault-around thread reads them without a lock.
pub(crate) struct BalloonBitmap(Box<[AtomicU64]>);

impl BalloonBitmap {
    pub fn contains(&self, page: Page) -> bool {
        self.0[page.0 / 64].load(Relaxed) & 1 << (page.0 % 64) != 0
    }

    /// Sets or clears a page's bit, and returns whether the bit has changed.
    fn set(&self, page: Page, is_ballooned: bool) -> bool {
        let changes = self.contains(page) != is_ballooned;
        if changes {
            let word = &self.0[page.0 / 64];
            word.store(word.load(Relaxed) ^ 1 << (page.0 % 64), Relaxed);
        }
        changes
    }
}

/// What the ledger records about one block.
#[derive(Clone, Copy, FromZeros)]
pub(crate) struct Entry {
    /// The number of the block's pages that are in the balloon.
    pub ballooned: u16,
    /// How many of those have entered the balloon since the last discard in this block.
    pub newly_ballooned: u16,
    /// The host may be mapping the block as 4 KiB pages.
    pub split: bool,
    /// The block's last report used `MADV_FREE`, so host reclaim may have split it since.
    pub was_lazy: bool,
    /// A part of the block has been discarded, and must stay so. The block is counted in its
    /// section of the [`NoHugePageRanges`](crate::no_huge_pages::NoHugePageRanges).
    pub forbids_huge_pages: bool,
    /// The block is in [`Ledger::deferred`].
    queued: bool,
}

pub(crate) struct Ledger {
    pages: Arc<BalloonBitmap>,
    entries: Box<[Entry]>,
    /// The blocks that have deferred work, with the time when it is due, earliest first. No block
    /// is listed twice.
    deferred: VecDeque<(Millis, Block)>,
    /// The number of pages in the balloon.
    ballooned: usize,
}

impl Ledger {
    pub fn new(blocks: usize) -> Self {
        Self {
            pages: Arc::new(BalloonBitmap(zeroed(blocks * BLOCK_PAGES / 64))),
            entries: zeroed(blocks),
            deferred: VecDeque::new(),
            ballooned: 0,
        }
    }

    pub fn pages(&self) -> Arc<BalloonBitmap> {
        Arc::clone(&self.pages)
    }

    pub fn ballooned(&self) -> usize {
        self.ballooned
    }

    pub fn entry(&mut self, block: Block) -> &mut Entry {
        &mut self.entries[block.0]
    }

    /// Puts a page in the balloon. Returns `false` if it was there already.
    pub fn insert(&mut self, page: Page) -> bool {
        let changed = self.pages.set(page, true);
        if changed {
            self.ballooned += 1;
            let entry = self.entry(page.block());
            entry.ballooned += 1;
            entry.newly_ballooned += 1;
        }
        changed
    }

    /// Takes a page out of the balloon. Returns `false` if it was not there.
    pub fn remove(&mut self, page: Page) -> bool {
        let changed = self.pages.set(page, false);
        if changed {
            self.ballooned -= 1;
            let entry = self.entry(page.block());
            entry.ballooned -= 1;
            entry.newly_ballooned = entry.newly_ballooned.min(entry.ballooned);
        }
        changed
    }

    /// Takes all of a block's pages out of the balloon.
    pub fn clear(&mut self, block: Block) {
        let words = &self.pages.0[block.first_page() / 64..][..BLOCK_PAGES / 64];
        words.iter().for_each(|word| word.store(0, Relaxed));
        let entry = &mut self.entries[block.0];
        self.ballooned -= usize::from(entry.ballooned);
        entry.ballooned = 0;
        entry.newly_ballooned = 0;
    }

    /// A bit for each of a block's pages, or `None` if the balloon holds none of them.
    pub fn bitmap(&self, block: Block) -> Option<[u64; BLOCK_PAGES / 64]> {
        let words = &self.pages.0[block.first_page() / 64..];
        (self.entries[block.0].ballooned > 0)
            .then(|| std::array::from_fn(|index| words[index].load(Relaxed)))
    }

    /// The pages of a block that are in the balloon.
    pub fn ballooned_runs(&self, block: Block) -> Vec<Run> {
        let pages = (block.first_page()..block.first_page() + BLOCK_PAGES).map(Page);
        let mut runs = pages.filter(|&page| self.pages.contains(page)).map(Run::from).collect();
        merge(&mut runs);
        runs
    }

    /// Queues a block for processing at `due`. An already queued block keeps its earlier time.
    /// `due` must not decrease between calls.
    pub fn defer(&mut self, block: Block, due: Millis) {
        if !std::mem::replace(&mut self.entry(block).queued, true) {
            self.deferred.push_back((due, block));
        }
    }

    pub fn next_due(&self) -> Option<Millis> {
        self.deferred.front().map(|&(due, _)| due)
    }

    /// Takes the first queued block off the queue, if it is due.
    pub fn pop_due(&mut self, now: Millis) -> Option<Block> {
        let (_, block) = self.deferred.pop_front_if(|(due, _)| *due <= now)?;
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
            ledger.defer(block, 0);
        }
        let bytes = size_of_val(&*ledger.pages.0)
            + size_of_val(&*ledger.entries)
            + ledger.deferred.capacity() * size_of::<(Millis, Block)>()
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
            let mut ledger = Ledger::new(2);
            let mut model = BTreeSet::new();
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
            let runs = [0, 1].map(|block| ledger.ballooned_runs(Block(block))).concat();
            prop_assert!(runs.into_iter().flat_map(Run::pages).eq(model.iter().copied()));
            prop_assert_eq!(ledger.ballooned(), model.len());
            prop_assert_eq!(usize::from(ledger.entry(Block(0)).ballooned), model.range(..512).count());
        }
    }
}
