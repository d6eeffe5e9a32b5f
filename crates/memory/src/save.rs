//! Reading the live memory of a paused guest, for a snapshot.

use std::io;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use vm_memory::{Bytes, GuestAddress};

use crate::pages::{BLOCK_PAGES, Block, PAGE_BYTES, Run, bytes};
use crate::region::Kind;
use crate::{GuestRam, PAGE_SIZE};

/// The pages in a balloon, as a snapshot stores them. Each block that has any is listed, in
/// ascending order, by its number and a bitmap of its pages.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BalloonedPages(pub Vec<(u32, [u64; BLOCK_PAGES / 64])>);

impl BalloonedPages {
    /// Returns a test of whether the page at an index within `block` is in the balloon.
    fn in_block(&self, block: Block) -> impl Fn(usize) -> bool {
        let index = self.0.binary_search_by_key(&block.0, |&(number, _)| number as usize);
        let words = index.map_or([0; _], |index| self.0[index].1);
        move |page| words[page / 64] & 1 << (page % 64) != 0
    }
}

impl GuestRam {
    /// The offset of a page in a snapshot's memory file, which stores the regions with no gaps
    /// between them.
    pub(crate) fn file_offset(&self, page: usize) -> u64 {
        self.runs_in(Run { start: 0, end: page }).map(Run::bytes).sum()
    }

    /// Passes each run of live pages to `write`, with its offset in a memory file. Returns the
    /// blocks that have any.
    ///
    /// A page is left out only if it is `unused`, is known to be neither in memory nor in swap, or
    /// is all zeros.
    pub fn save(
        &self,
        unused: &BalloonedPages,
        mut write: impl FnMut(u64, &[u8]) -> io::Result<()>,
    ) -> io::Result<Vec<Range<u32>>> {
        let mut live = Vec::<Range<u32>>::new();
        let mut buffer = vec![0; BLOCK_PAGES * PAGE_BYTES];
        for (number, block) in (0..).zip((0..self.blocks()).map(Block)) {
            if !self.has_block(block) {
                continue;
            }
            let mut pages = self.may_have_data(block);
            let is_unused = unused.in_block(block);
            (0..).zip(&mut pages).for_each(|(page, is_live)| *is_live &= !is_unused(page));
            let mut has_data = false;
            for run in Run::matching(block.first_page(), &pages, |&is_live| is_live) {
                let contents = &mut buffer[..run.pages().len() * PAGE_BYTES];
                self.memory()
                    .read_slice(contents, GuestAddress(bytes(run.start)))
                    .map_err(io::Error::other)?;
                let pages = contents.as_chunks::<PAGE_BYTES>().0;
                for part in Run::matching(0, pages, |page| *page != [0; PAGE_BYTES]) {
                    write(
                        self.file_offset(run.start + part.start),
                        pages[part.pages()].as_flattened(),
                    )?;
                    has_data = true;
                }
            }
            match live.last_mut() {
                Some(last) if has_data && last.end == number => last.end += 1,
                _ => live.extend(has_data.then_some(number..number + 1)),
            }
        }
        Ok(live)
    }

    /// Returns a flag for each page of a block, which is `false` if the page is known to hold no
    /// data.
    fn may_have_data(&self, block: Block) -> Vec<bool> {
        let run = self.block_run(block);
        let region = self.find_region(block.first_page()).expect("the block is RAM");
        let resident = || self.mincore_block(block).resident_runs().collect();
        let mut runs: Vec<_> = match &region.kind {
            Kind::SharedFile(file) => data_runs(file, region.pages.start, run),
            Kind::Hugetlb(_) => resident(),
            _ => match self.page_map(run) {
                Some(map) => map.populated_runs().collect(),
                // A jail has no `pagemap`, and `mincore` cannot tell a swapped page from an
                // unpopulated one.
                None if crate::has_swap() => vec![run],
                None => resident(),
            },
        };
        runs.extend(self.file_parts(run));
        let mut pages = vec![false; run.pages().len()];
        runs.iter().for_each(|part| pages[part.start - run.start..part.end - run.start].fill(true));
        pages
    }
}

/// The parts of `run` that are not holes in a memfd, which starts at `first_page`. Its pages in
/// swap count as data.
fn data_runs(file: &std::os::fd::OwnedFd, first_page: usize, run: Run) -> Vec<Run> {
    let find = |from: SeekFrom| {
        seek(file, from).map(|offset| first_page + usize::try_from(offset / PAGE_SIZE).unwrap_or(0))
    };
    let mut runs = Vec::new();
    let mut next = run.start;
    while next < run.end {
        let start = match find(SeekFrom::Data(bytes(next - first_page))) {
            Ok(start) if start < run.end => start,
            Ok(_) | Err(rustix::io::Errno::NXIO) => break,
            Err(_) => return vec![run],
        };
        next = find(SeekFrom::Hole(bytes(start - first_page)))
            .unwrap_or(run.end)
            .clamp(start + 1, run.end);
        runs.push(Run { start, end: next });
    }
    runs
}
