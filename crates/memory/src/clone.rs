//! The part of a clone's RAM that is a private mapping of its snapshot's memory file.
//!
//! A page that the guest gives up there is replaced with anonymous memory. `MADV_DONTNEED` would
//! free the private copy too, but the page would then read as it was in the snapshot, and could
//! never be part of a huge page.

use std::fs::File;
use std::io;
use std::ops::Range;

use parking_lot::Mutex;
use rustix::mm::{self, MapFlags};

use crate::file_runs::FileRuns;
use crate::hint::Hint;
use crate::pages::{Block, Run};
use crate::region::PROTECTION;
use crate::{GuestRam, tmpfs};

/// The most mappings of the memory file that a clone starts with.
const MAX_INITIAL_RUNS: usize = 2048;
/// Once mappings have been cut this many times, no more are cut to replace a whole block. A guest
/// could otherwise make the VMM run out of VMAs.
const MAX_CUTS: usize = 8192;
/// The same limit for replacing less than a block.
pub(crate) const MAX_CUTS_WITHIN_BLOCKS: usize = 2048;

/// Joins the runs that are closest together, until at most [`MAX_INITIAL_RUNS`] are left. Mapping
/// the gaps between them is harmless, because the file has zeros there.
fn coarsen(mut runs: Vec<Run>) -> Vec<Run> {
    let mut least_gap = 1;
    while runs.len() > MAX_INITIAL_RUNS {
        least_gap *= 2;
        runs.dedup_by(|next, kept| {
            let joins = next.start - kept.end < least_gap;
            kept.end = if joins { next.end } else { kept.end };
            joins
        });
    }
    runs
}

impl GuestRam {
    /// Maps the `live` blocks from a snapshot's memory file, which must be as long as the RAM. The
    /// RAM must be private and unused, and the ranges must ascend.
    pub fn map_snapshot(&self, file: &File, live: &[Range<u32>]) -> io::Result<()> {
        let is_valid =
            live.iter().all(|blocks| !blocks.is_empty() && blocks.end as usize <= self.blocks())
                && live.is_sorted_by(|one, next| one.end <= next.start)
                && self.kind(Block(0)).can_free_lazily();
        if !is_valid {
            return Err(io::Error::other("its list of live blocks does not fit the RAM"));
        }
        let page = |block: u32| Block(block as usize).first_page();
        let runs =
            live.iter().map(|blocks| Run { start: page(blocks.start), end: page(blocks.end) });
        let runs: Vec<_> =
            coarsen(runs.collect()).into_iter().flat_map(|run| self.runs_in(run)).collect();
        // The file's trailer takes up a further page, so a file with no holes in these runs stores
        // more bytes than they add up to.
        if tmpfs::stores_less_than(file, runs.iter().map(|run| run.bytes()).sum::<u64>() + 1)? {
            let holes = runs.iter().flat_map(|run| {
                let offset = self.file_offset(run.start);
                tmpfs::holes(file, offset..offset + run.bytes())
            });
            tmpfs::allocate(file, &holes.collect::<Vec<_>>())?;
        }
        for &run in &runs {
            let (start, len) = self.host_range(run);
            let offset = self.file_offset(run.start);
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: a run lies in guest RAM, to which no Rust reference exists.
            unsafe { mm::mmap(start, len, PROTECTION, flags, file, offset) }?;
            self.hint(run, Hint::DontDump)?;
        }
        let runs = Mutex::new(FileRuns::new(&runs));
        self.file_runs.set(runs).map_err(|_| io::Error::other("the RAM has a snapshot already"))
    }

    /// Replaces a run within one block with fresh anonymous memory, which reads as zeros. Returns
    /// `false` if that would make too many mappings, or if the `mmap` fails.
    pub(crate) fn make_anonymous(&self, block: Block, run: Run, page_size: Hint) -> bool {
        let Some(mut runs) = self.file_runs.get().map(Mutex::lock) else { return false };
        let overlapping: Vec<_> = runs.overlapping(run).collect();
        let is_whole = run == self.block_run(block);
        // Less than a block always counts as a cut, even at the end of a mapping, because the
        // kernel need not merge pieces that are replaced one at a time.
        let is_cut = !is_whole
            || overlapping.iter().any(|other| other.start < run.start && run.end < other.end);
        let max_cuts = if is_whole { MAX_CUTS } else { MAX_CUTS_WITHIN_BLOCKS };
        if is_cut && runs.cuts >= max_cuts {
            return false;
        }
        let (start, len) = self.host_range(run);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: a run lies in guest RAM, to which no Rust reference exists.
        if unsafe { mm::mmap_anonymous(start, len, PROTECTION, flags) }.is_err() {
            return false;
        }
        // The kernel merges the new VMA with its neighbours only if it has the same advice.
        let _ = self.hint(run, Hint::DontDump);
        let _ = self.hint(run, page_size);
        runs.cuts += usize::from(is_cut);
        for other in overlapping {
            runs.remove_from(other, run);
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_runs_are_joined_across_their_smallest_gaps() {
        let run = |number: usize| Run {
            start: number * 1024 + number / 100 * 100_000,
            end: number * 1024 + number / 100 * 100_000 + 512,
        };
        assert_eq!(coarsen((0..5000).map(run).collect()).len(), 50);
    }
}
