//! Paging guest RAM out, and fetching it back by the block. Neither changes what the guest reads, and a failure
//! only leaves a page where it was, so errors are ignored.

use std::time::{Duration, Instant};

use super::Discarder;
use crate::hint::Hint;
use crate::millis::Millis;
use crate::pages::{Block, Run, bytes};
use crate::paging::Request;
use crate::refaults::RefaultWatch;
use crate::region::Kind;
use crate::{Direction, host};

/// How long to work before the device serves its queues again. A block that has been started is finished.
const TURN: Duration = Duration::from_millis(10);
/// A wake that the fetch limit has cut short goes on if the limit is raised within this time.
const WAKE_TIME: Millis = 15_000;
/// After a burst, the next is not looked for until a millisecond has passed for this many blocks. That bounds the
/// share of a CPU that a large guest can spend on surveys.
const BLOCKS_PER_MILLISECOND: usize = 16;

#[derive(Default)]
pub(super) struct Pager {
    task: Option<Task>,
    watch: RefaultWatch,
    /// The guest was paged out on request and has not been fetched whole, so it is watched even with no limit set.
    is_paged_out: bool,
    /// The block at which the last page-out stopped. The next starts there, so that it reaches what has come back
    /// from swap only after everything else.
    hand: usize,
    waking_until: Millis,
}

enum Task {
    /// Pages out up to so many bytes, from up to so many blocks.
    PageOut { bytes: u64, blocks: usize },
    /// Fetches every block from `next` on, up to so many bytes.
    Wake { bytes: u64, next: usize },
    /// Finds the blocks that are in swap, and how many pages of each are resident.
    Survey { next: usize, found: Vec<(usize, Block)>, credit: u64 },
    /// Fetches those blocks, from the last, until the credit is spent.
    FetchAround { blocks: Vec<(usize, Block)>, credit: u64 },
}

impl Pager {
    pub fn next_due(&self) -> Option<Millis> {
        if self.task.is_some() { Some(0) } else { self.watch.next_due() }
    }
}

impl Discarder {
    /// Takes up a new request or limit from [`Self::paging`]. [`Self::run_due_work`] does the work.
    pub fn update_paging(&mut self, now: Instant) {
        let clock = self.advance(now);
        let mut shared = self.paging.0.lock();
        let request = shared.request.take();
        shared.is_serving |= request.is_some();
        drop(shared);
        match request {
            Some(Request { direction: Direction::Out, bytes }) => {
                self.pager.waking_until = 0;
                self.pager.task = Some(Task::PageOut { bytes, blocks: self.ram.blocks() });
            }
            Some(Request { direction: Direction::In, bytes }) => {
                self.pager.waking_until = clock + WAKE_TIME;
                self.pager.task = Some(Task::Wake { bytes, next: 0 });
            }
            None if clock < self.pager.waking_until => {
                self.pager.task.get_or_insert(Task::Wake { bytes: u64::MAX, next: 0 });
            }
            None => {}
        }
        if self.pager.watch.next_due().is_none() && self.fetches_on_refault(now) {
            self.pager.watch.restart(clock);
        }
    }

    fn fetches_on_refault(&self, now: Instant) -> bool {
        self.paging.limit(now).map_or(self.pager.is_paged_out, |limit| limit.on_refault)
    }

    pub(super) fn run_pager(&mut self, now: Instant) {
        if self.pager.task.is_none() && self.pager.next_due().is_some_and(|due| due <= self.clock) {
            self.watch_for_refaults(now);
        }
        if self.pager.task.is_none() {
            return;
        }
        let started = Instant::now();
        let has_spare_memory = host::has_spare_memory();
        while started.elapsed() < TURN
            && let Some(task) = self.pager.task.take()
        {
            let limit = self.paging.limit(now).map_or(u64::MAX, |limit| limit.bytes);
            self.pager.task = self.step(task, has_spare_memory && limit > 0);
        }
    }

    fn watch_for_refaults(&mut self, now: Instant) {
        let credit = self.pager.watch.poll(self.clock);
        let is_allowed = self.fetches_on_refault(now);
        if let Some(credit) = credit.filter(|_| is_allowed) {
            self.pager.task = Some(Task::Survey { next: 0, found: Vec::new(), credit });
        } else if !is_allowed && !self.pager.is_paged_out {
            self.pager.watch.stop();
        }
    }

    /// Deals with one block, and returns what is left to do.
    fn step(&mut self, task: Task, may_fetch: bool) -> Option<Task> {
        match task {
            // With no swap to go to, a page-out would only split huge pages.
            Task::PageOut { bytes: bytes @ 1.., blocks: blocks @ 1.. } if host::has_free_swap() => {
                let block = self.ram.block_from(self.pager.hand).or(self.ram.block_from(0))?;
                self.pager.hand = block.0 + 1;
                let bytes = bytes.saturating_sub(self.page_out(block));
                Some(Task::PageOut { bytes, blocks: blocks - 1 })
            }
            Task::PageOut { .. } => {
                self.paging.0.lock().is_serving = false;
                self.pager.is_paged_out = true;
                self.pager.watch.start_after_page_out(self.clock);
                None
            }
            Task::Wake { bytes, next } => {
                let is_allowed = may_fetch && bytes > 0;
                let Some(block) = self.ram.block_from(next).filter(|_| is_allowed) else {
                    self.finish_wake(is_allowed);
                    return None;
                };
                let bytes = bytes.saturating_sub(self.fetch(block));
                Some(Task::Wake { bytes, next: block.0 + 1 })
            }
            Task::Survey { next, mut found, credit } if may_fetch => {
                let Some(block) = self.ram.block_from(next) else {
                    // The blocks that the guest has touched most are fetched first.
                    found.sort_unstable();
                    return Some(Task::FetchAround { blocks: found, credit });
                };
                let pages = self.ram.page_map(self.ram.block_run(block));
                let in_swap = pages.filter(|pages| pages.swapped_runs().next().is_some());
                found.extend(in_swap.map(|pages| (pages.resident(), block)));
                Some(Task::Survey { next: block.0 + 1, found, credit })
            }
            Task::FetchAround { mut blocks, credit: credit @ 1.. }
                if may_fetch && !blocks.is_empty() =>
            {
                let credit = credit.saturating_sub(self.fetch(blocks.pop()?.1));
                Some(Task::FetchAround { blocks, credit })
            }
            Task::Survey { .. } | Task::FetchAround { .. } => {
                let pause = self.ram.blocks() / BLOCKS_PER_MILLISECOND;
                self.pager.watch.restart(self.clock + pause as Millis);
                None
            }
        }
    }

    fn finish_wake(&mut self, is_complete: bool) {
        self.paging.0.lock().is_serving = false;
        self.pager.is_paged_out = !is_complete;
        if is_complete {
            self.pager.waking_until = 0;
        }
        self.pager.watch.restart(self.clock);
    }

    /// Returns how much has left memory. The kernel refuses to page out a block that is locked.
    fn page_out(&mut self, block: Block) -> u64 {
        let run = self.ram.block_run(block);
        let mapped = |this: &Self| this.ram.page_map(run).map_or(0, |pages| pages.resident());
        let before = mapped(self);
        // Other clones use a snapshot's page cache too.
        let runs = match self.ram.kind(block) {
            Kind::PrivateFile => {
                self.ram.page_map(run).iter().flat_map(|pages| pages.private_runs()).collect()
            }
            _ => vec![run],
        };
        if before == 0 || runs.iter().any(|&run| self.ram.hint(run, Hint::PageOut).is_err()) {
            return 0;
        }
        self.ledger.entry(block).split |= self.ram.kind(block).uses_thp();
        let moved = bytes(before.saturating_sub(mapped(self)));
        self.paging.0.lock().paged.out += moved;
        // A cgroup's limit on swap stops the pages only after the kernel has split them.
        if moved == 0 && bytes(before) == run.bytes() {
            self.schedule_collapse(block);
        }
        moved
    }

    /// A shared file's pages in swap have no entry in the page map, so they are found once they have been read.
    /// Those that a disk has yet to deliver stay in the swap cache.
    fn map_swap_cache(&mut self, block: Block, mapped: usize) -> u64 {
        let presence = self.ram.presence(block);
        for run in presence.resident_runs() {
            let _ = self.ram.hint(run, Hint::Populate);
        }
        let fetched = bytes(presence.count(self.ram.block_run(block)).saturating_sub(mapped));
        self.paging.add_fetched(fetched);
        fetched
    }

    /// Maps all of a block that is in swap, and returns how much that was. Pages that the guest has given up stay
    /// discarded, so only a block that has none gets a huge page.
    fn fetch(&mut self, block: Block) -> u64 {
        let run = self.ram.block_run(block);
        // This starts all the reads at once. In a snapshot it would also read the holes.
        if !self.ram.is_from_file(run) {
            let _ = self.ram.hint(run, Hint::WillNeed);
        }
        let Some(pages) = self.ram.page_map(run) else { return 0 };
        if matches!(self.ram.kind(block), Kind::SharedFile(_)) {
            return self.map_swap_cache(block, pages.resident());
        }
        let swapped: Vec<_> = pages.swapped_runs().collect();
        for &run in &swapped {
            let _ = self.ram.hint(run, Hint::Populate);
        }
        let fetched = swapped.into_iter().map(Run::bytes).sum();
        self.paging.add_fetched(fetched);
        if fetched + bytes(pages.resident()) == run.bytes() && self.ledger.entry(block).held == 0 {
            self.ledger.entry(block).split |= fetched > 0 && self.ram.kind(block).uses_thp();
            self.restore_in_use(block);
            // A collapse fails if the guest faults on the block at that moment, so it gets a second try.
            if self.ledger.entry(block).split {
                self.schedule_collapse(block);
            }
        }
        fetched
    }
}
