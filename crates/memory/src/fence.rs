//! Keeps huge pages out of blocks that are partly ballooned.
//!
//! A fault or khugepaged would otherwise fill such a block whole, ballooned pages included. The only
//! way to forbid that is `MADV_NOHUGEPAGE`, which splits the mapping. So that a guest cannot make
//! mappings without limit, RAM is fenced in a fixed number of sections: one block each up to 4 GiB of
//! address space, and more above.

use std::ops::Range;

use crate::GuestRam;
use crate::advise::Hint;
use crate::pages::Block;

const MAX_SECTIONS: usize = 2048;

pub(crate) struct Fence {
    section_blocks: usize,
    /// Fenced blocks in each section.
    counts: Vec<u32>,
}

impl Fence {
    pub fn new(blocks: usize) -> Self {
        let section_blocks = blocks.div_ceil(MAX_SECTIONS);
        Self { section_blocks, counts: vec![0; blocks.div_ceil(section_blocks)] }
    }

    pub fn covers(&self, block: Block) -> bool {
        self.counts[block.0 / self.section_blocks] > 0
    }

    /// Each block is raised and lowered in turn. Returns the blocks whose fence came down, if any.
    pub fn set(&mut self, ram: &GuestRam, block: Block, raised: bool) -> Range<usize> {
        let section = block.0 / self.section_blocks;
        let blocks = section * self.section_blocks..(section + 1) * self.section_blocks;
        let was_covered = self.covers(block);
        let count = &mut self.counts[section];
        *count = if raised { *count + 1 } else { *count - 1 };
        if self.covers(block) != was_covered {
            for run in ram.runs_of(blocks.clone()) {
                // If this fails, memory is wasted or slow, but none is lost.
                let _ = ram.hint(run, if raised { Hint::NoHugePages } else { Hint::HugePages });
            }
        }
        if self.covers(block) { 0..0 } else { blocks }
    }
}
