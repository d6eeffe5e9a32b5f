//! Keeps huge pages out of blocks that the guest has given up only a part of.
//!
//! A page fault or khugepaged would otherwise fill such a block completely, including the pages
//! that were discarded. The only way to prevent that is `MADV_NOHUGEPAGE`, which splits the
//! mapping. To bound the number of mappings that a guest can cause, the advice is applied to a
//! fixed number of sections. A section is one block in a guest of up to 4 GiB of address space, and
//! several in a larger one.

use std::ops::Range;

use crate::GuestRam;
use crate::hint::Hint;
use crate::pages::Block;

const MAX_SECTIONS: usize = 2048;

pub(crate) struct NoHugePageRanges {
    section_blocks: usize,
    /// For each section, the number of its blocks that must not have a huge page.
    counts: Vec<u32>,
    /// The number of sections whose count is not 0.
    covered_sections: usize,
}

impl NoHugePageRanges {
    pub fn new(blocks: usize) -> Self {
        let section_blocks = blocks.div_ceil(MAX_SECTIONS);
        Self {
            section_blocks,
            counts: vec![0; blocks.div_ceil(section_blocks)],
            covered_sections: 0,
        }
    }

    /// Whether `MADV_NOHUGEPAGE` applies to a block, for its own sake or for that of another block
    /// in its section.
    pub fn covers(&self, block: Block) -> bool {
        self.counts[block.0 / self.section_blocks] > 0
    }

    /// The number of blocks that the advice applies to.
    pub fn covered_blocks(&self) -> usize {
        self.covered_sections * self.section_blocks
    }

    /// The blocks that the advice applies to. Some may lie outside RAM.
    pub fn blocks(&self) -> impl Iterator<Item = Block> {
        let sections = (0..self.counts.len()).filter(|&section| self.counts[section] > 0);
        sections.flat_map(|section| self.blocks_of(section)).map(Block)
    }

    fn blocks_of(&self, section: usize) -> Range<usize> {
        section * self.section_blocks..(section + 1) * self.section_blocks
    }

    /// Forbids or allows huge pages in a block. For each block, calls must alternate between the
    /// two. Returns the blocks of its section if the section's advice has changed, and an empty
    /// range otherwise.
    pub fn set(&mut self, ram: &GuestRam, block: Block, is_forbidden: bool) -> Range<usize> {
        let section = block.0 / self.section_blocks;
        let was_covered = self.covers(block);
        let count = &mut self.counts[section];
        *count = if is_forbidden { *count + 1 } else { *count - 1 };
        if self.covers(block) == was_covered {
            return 0..0;
        }
        self.covered_sections =
            if is_forbidden { self.covered_sections + 1 } else { self.covered_sections - 1 };
        for run in ram.runs_of(self.blocks_of(section)) {
            // If this fails, the guest may use more memory or run more slowly, but loses no data.
            let _ = ram.hint(run, if is_forbidden { Hint::NoHugePages } else { Hint::HugePages });
        }
        self.blocks_of(section)
    }
}
