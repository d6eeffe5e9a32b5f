//! The part of a clone's RAM that is a private mapping of its snapshot's memory file.
//!
//! A page that the guest gives up there is replaced with anonymous memory. `MADV_DONTNEED` would free the private
//! copy too, but the page would then read as it was in the snapshot, and could never be part of a huge page.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;

use parking_lot::Mutex;
use rustix::mm::{self, MapFlags};

use crate::advise::Hint;
use crate::pages::{Block, Run};
use crate::region::PROTECTION;
use crate::{GuestRam, tmpfs};

/// The most mappings of the file that a clone starts with.
const MAX_INITIAL_RUNS: usize = 2048;
/// The most times that a mapping is cut in two, for a whole block and for less. The kernel may never join the
/// pieces again, so a cut is not paid back when they go.
const MAX_CUTS: usize = 8192;
const MAX_CUTS_WITHIN_BLOCKS: usize = 2048;

pub(crate) struct FileRuns {
    /// The end of each run of pages, by its start.
    ends: BTreeMap<usize, usize>,
    cuts: usize,
}

impl FileRuns {
    fn overlapping(&self, run: Run) -> impl Iterator<Item = Run> {
        let before_end = self.ends.range(..run.end).rev().map(|(&start, &end)| Run { start, end });
        before_end.take_while(move |other| other.end > run.start)
    }
}

/// Joins the runs that are closest together until few enough are left. The file has zeros between them.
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
    /// Maps the `live` blocks from a snapshot's memory file, which must be as long as the RAM. The RAM must be
    /// private and unused, and the ranges must ascend.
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
        // The file's trailer takes up a further page.
        if tmpfs::stores_less_than(file, runs.iter().map(|run| run.bytes()).sum::<u64>() + 1)? {
            let holes = runs.iter().flat_map(|run| {
                let offset = self.file_offset(run.start);
                tmpfs::holes(file, offset..offset + run.bytes())
            });
            tmpfs::allocate(file, &holes.collect::<Vec<_>>())?;
        }
        let mut ends = BTreeMap::new();
        for run in runs {
            let (start, len) = self.host_range(run);
            let offset = self.file_offset(run.start);
            let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
            // SAFETY: a run lies in guest RAM, to which no Rust reference exists.
            unsafe { mm::mmap(start, len, PROTECTION, flags, file, offset) }?;
            self.hint(run, Hint::DontDump)?;
            ends.insert(run.start, run.end);
        }
        let runs = Mutex::new(FileRuns { ends, cuts: 0 });
        self.file_runs.set(runs).map_err(|_| io::Error::other("the RAM has a snapshot already"))
    }

    /// The parts of `run` that are mapped from the file.
    pub(crate) fn file_parts(&self, run: Run) -> Vec<Run> {
        let Some(runs) = self.file_runs.get() else { return Vec::new() };
        runs.lock().overlapping(run).filter_map(|other| other.intersect(run)).collect()
    }

    pub(crate) fn is_from_file(&self, run: Run) -> bool {
        self.file_runs.get().is_some_and(|runs| runs.lock().overlapping(run).next().is_some())
    }

    /// Replaces a run within one block with zeros. Returns `false` if that would make too many mappings, or has failed.
    pub(crate) fn make_anonymous(&self, block: Block, run: Run, page_size: Hint) -> bool {
        let Some(mut runs) = self.file_runs.get().map(Mutex::lock) else { return false };
        let overlapping: Vec<_> = runs.overlapping(run).collect();
        let is_whole = run == self.block_run(block);
        // Pages that are taken from the end of a mapping one at a time need not join up either.
        let cuts = !is_whole
            || overlapping.iter().any(|other| other.start < run.start && run.end < other.end);
        if cuts && runs.cuts >= if is_whole { MAX_CUTS } else { MAX_CUTS_WITHIN_BLOCKS } {
            return false;
        }
        let (start, len) = self.host_range(run);
        let flags = MapFlags::PRIVATE | MapFlags::FIXED | MapFlags::NORESERVE;
        // SAFETY: a run lies in guest RAM, to which no Rust reference exists.
        if unsafe { mm::mmap_anonymous(start, len, PROTECTION, flags) }.is_err() {
            return false;
        }
        // With the same advice as its neighbours, it joins their mapping.
        let _ = (self.hint(run, Hint::DontDump), self.hint(run, page_size));
        runs.cuts += usize::from(cuts);
        for other in overlapping {
            runs.ends.remove(&other.start);
            let rest = [(other.start, run.start), (run.end, other.end)];
            runs.ends.extend(rest.into_iter().filter(|(start, end)| start < end));
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;
    use std::time::Instant;

    use procfs::process::Process;
    use rustix::fs::{MemfdFlags, memfd_create};
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::{Discarder, Options, PAGE_SIZE};

    #[test]
    fn reported_pages_read_as_zeros_and_mappings_stay_bounded_however_a_clone_scatters_them() {
        const PAGES: u64 = 16_384;
        let file = File::from(memfd_create("memory", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(PAGES * PAGE_SIZE).unwrap();
        (0..PAGES).for_each(|page| file.write_all_at(&[7], page * PAGE_SIZE).unwrap());
        let ram = std::sync::Arc::new(
            GuestRam::new(Options { size: PAGES * PAGE_SIZE, ..Options::default() }).unwrap(),
        );
        ram.map_snapshot(&file, std::slice::from_ref(&(0..32))).unwrap();
        let mut discarder = Discarder::new(ram.clone()).unwrap();
        discarder.expect_zeros(true);

        let address = |page| GuestAddress(page * PAGE_SIZE);
        for page in (0..PAGES).step_by(2) {
            ram.memory().write_obj(0u8, address(page)).unwrap();
            discarder.report(&[(address(page), 4096)], Instant::now());
        }
        assert!(
            (0..PAGES).all(|page| u64::from(ram.memory().read_obj::<u8>(address(page)).unwrap())
                == page % 2 * 7)
        );
        let mappings = || {
            let ours = ram.host_base() as u64..ram.host_base() as u64 + PAGES * PAGE_SIZE;
            Process::myself()
                .unwrap()
                .maps()
                .unwrap()
                .iter()
                .filter(|map| ours.contains(&map.address.0))
                .count()
        };
        assert!(mappings() <= 2 * MAX_CUTS_WITHIN_BLOCKS + 1, "{}", mappings());

        discarder.report(&[(address(0), 64 << 20)], Instant::now());
        assert_eq!((mappings(), ram.residency().unwrap().resident), (1, 0));
    }

    #[test]
    fn too_many_runs_are_joined_across_their_smallest_gaps() {
        let run = |number: usize| Run {
            start: number * 1024 + number / 100 * 100_000,
            end: number * 1024 + number / 100 * 100_000 + 512,
        };
        assert_eq!(coarsen((0..5000).map(run).collect()).len(), 50);
    }
}
