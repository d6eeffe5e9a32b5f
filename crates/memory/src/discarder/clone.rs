//! Saving and restoring the balloon's pages, and discarding memory that a clone maps from its
//! snapshot.

use std::time::Instant;

use super::balloon::GRACE_PERIOD;
use super::{Discarder, Timing};
use crate::hint::Hint;
use crate::pages::{BLOCK_PAGES, Block, Run};
use crate::{Backing, BalloonedPages};

impl Discarder {
    /// Sets whether the driver expects the pages that it gives up to read as zeros, as with a
    /// poison value of 0.
    pub fn expect_zeros(&mut self, expects_zeros: bool) {
        self.expects_zeros = expects_zeros;
    }

    /// Whether the driver negotiated `MUST_TELL_HOST`. Such a guest does not use ballooned pages,
    /// so a snapshot can leave their contents out.
    pub fn must_tell_host(&self) -> bool {
        self.timing == Timing::UntilDeflated
    }

    /// The pages that are in the balloon, in the form that a snapshot stores.
    pub fn ballooned_pages(&mut self) -> BalloonedPages {
        let blocks = (0..).zip((0..self.ram.blocks()).map(Block));
        let ballooned =
            blocks.filter_map(|(number, block)| Some((number, self.ledger.bitmap(block)?)));
        BalloonedPages(ballooned.collect())
    }

    /// Puts a snapshot's ballooned pages in a clone's balloon. Any page that is not RAM is ignored.
    pub fn restore_ballooned(&mut self, pages: &BalloonedPages, now: Instant) {
        let due = self.advance_clock(now) + GRACE_PERIOD;
        for &(block, words) in &pages.0 {
            let set = (0..BLOCK_PAGES).filter(|page| words[page / 64] & 1 << (page % 64) != 0);
            let frames = set
                .filter_map(|page| u32::try_from(Block(block as usize).first_page() + page).ok());
            for page in frames.filter_map(|frame| self.ram.page(frame)) {
                self.ledger.insert(page);
                self.ledger.defer(page.block(), due);
            }
        }
    }

    /// Prepares runs for a discard, by replacing the parts that are mapped from a snapshot with
    /// anonymous memory where possible. Returns the runs that are safe to discard.
    pub(super) fn detach_from_snapshot(&self, runs: Vec<Run>) -> Vec<Run> {
        if !runs.iter().any(|&run| self.ram.is_from_file(run)) {
            return runs;
        }
        let parts = runs.into_iter().flat_map(Run::by_block).filter(|&(block, run)| {
            let is_whole = run == self.ram.block_run(block);
            // Replacing less than a block costs VMAs, so it is done only for a driver that needs
            // zeros. For any other, `MADV_DONTNEED` frees the private copies.
            if !self.ram.is_from_file(run) || (!is_whole && !self.expects_zeros) {
                return true;
            }
            let is_huge = is_whole
                && self.ram.options().backing == Backing::Thp
                && !self.no_huge_pages.covers(block);
            let hint = if is_huge { Hint::HugePages } else { Hint::NoHugePages };
            // If the run stays on the file, a discard would bring the snapshot's bytes back. A
            // driver that expects zeros must then keep the pages that it has zeroed.
            self.ram.make_anonymous(block, run, hint) || !self.expects_zeros
        });
        parts.map(|(_, run)| run).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs::File;
    use std::os::unix::fs::FileExt;

    use procfs::process::Process;
    use rustix::fs::{MemfdFlags, memfd_create};
    use vm_memory::{Bytes, GuestAddress};

    use super::*;
    use crate::clone::MAX_CUTS_WITHIN_BLOCKS;
    use crate::{GuestRam, Options, PAGE_SIZE};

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
}
