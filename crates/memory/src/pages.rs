//! Pages, runs of pages and 2 MiB blocks. All are numbered by guest physical address, and only this
//! crate makes them, so each is known to lie in RAM.

use std::ops::Range;

/// Bytes in a page.
pub const PAGE_SIZE: u64 = 4096;
/// Bytes in a block: one huge page.
pub const BLOCK_SIZE: u64 = 2 << 20;

pub(crate) const PAGE_BYTES: usize = 4096;
pub(crate) const BLOCK_PAGES: usize = 512;

/// A page of guest RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Page(pub(crate) usize);

impl Page {
    pub(crate) fn block(self) -> Block {
        Block(self.0 / BLOCK_PAGES)
    }
}

/// A block of guest RAM. The last one may be short.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Block(pub usize);

impl Block {
    pub fn first_page(self) -> usize {
        self.0 * BLOCK_PAGES
    }
}

/// Consecutive pages of guest RAM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Run {
    pub start: usize,
    pub end: usize,
}

impl Run {
    /// The runs of pages whose entries match, given one entry for each page from `first_page` on.
    pub fn matching<T>(
        first_page: usize,
        entries: &[T],
        matches: fn(&T) -> bool,
    ) -> impl Iterator<Item = Self> {
        let mut end = first_page;
        entries.chunk_by(move |one, next| matches(one) == matches(next)).filter_map(move |alike| {
            end += alike.len();
            matches(&alike[0]).then_some(Self { start: end - alike.len(), end })
        })
    }

    pub fn pages(self) -> Range<usize> {
        self.start..self.end
    }

    pub fn bytes(self) -> u64 {
        bytes(self.end - self.start)
    }

    pub fn intersect(self, other: Self) -> Option<Self> {
        let run = Self { start: self.start.max(other.start), end: self.end.min(other.end) };
        (run.start < run.end).then_some(run)
    }

    /// Cuts the run at every block boundary, and returns each part with its block.
    pub fn by_block(self) -> impl Iterator<Item = (Block, Self)> {
        (self.start / BLOCK_PAGES..self.end.div_ceil(BLOCK_PAGES)).filter_map(move |index| {
            let start = Block(index).first_page();
            Some((Block(index), self.intersect(Self { start, end: start + BLOCK_PAGES })?))
        })
    }
}

impl From<Page> for Run {
    fn from(page: Page) -> Self {
        Self { start: page.0, end: page.0 + 1 }
    }
}

/// The size of this many pages.
pub(crate) fn bytes(pages: usize) -> u64 {
    pages as u64 * PAGE_SIZE
}

/// Sorts runs, and joins those that touch or overlap.
pub(crate) fn merge(runs: &mut Vec<Run>) {
    runs.sort_unstable();
    runs.dedup_by(|next, kept| {
        let joins = next.start <= kept.end;
        if joins {
            kept.end = kept.end.max(next.end);
        }
        joins
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_and_overlaps_merge_in_any_order() {
        let run = |(start, end)| Run { start, end };
        let mut runs = [(8, 9), (2, 4), (0, 2), (1, 3), (5, 8), (6, 7)].map(run).to_vec();
        merge(&mut runs);
        assert_eq!(runs, [(0, 4), (5, 9)].map(run));
    }
}
