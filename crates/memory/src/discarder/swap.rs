//! Paging guest RAM out, and fetching it back by the block. Neither changes what the guest reads,
//! and a failure only leaves a page where it was, so errors are ignored.

use std::time::{Duration, Instant};

use super::Discarder;
use crate::hint::Hint;
use crate::millis::Millis;
use crate::pages::{Block, Run, bytes};
use crate::paging::Request;
use crate::refaults::RefaultWatch;
use crate::region::Kind;
use crate::{Direction, host};

/// How long the pager works before the device serves its queues again. It always finishes the block
/// that it has started.
const TIME_SLICE: Duration = Duration::from_millis(10);
/// A wake that the fetch limit has cut short goes on if the limit is raised within this time.
const WAKE_TIME: Millis = 15_000;
/// After a fetch, the refault watch pauses for a millisecond for every this many blocks of RAM.
/// That bounds the share of a CPU that scanning a large guest can take.
const BLOCKS_PER_MILLISECOND: usize = 16;

/// The state of paging, which advances one block at a time.
#[derive(Default)]
pub(super) struct Pager {
    task: Option<Task>,
    watch: RefaultWatch,
    /// The guest was paged out on request, and no wake has fetched all of it since. Its refaults
    /// then cause fetches even if no [`FetchLimit`](crate::FetchLimit) asks for that.
    is_paged_out: bool,
    /// The clock hand: the block at which the next page-out starts. Each page-out continues where
    /// the last one stopped, so memory that the guest has faulted back in is reached last.
    hand: usize,
    /// Until this time, a new fetch limit resumes an incomplete wake.
    waking_until: Millis,
}

enum Task {
    /// Pages out until `bytes` have left memory, or `blocks` more blocks have been visited.
    PageOut { bytes: u64, blocks: usize },
    /// Fetches every block from `next` on, until `bytes` have been fetched.
    Wake { bytes: u64, next: usize },
    /// Follows a burst of refaults. It lists the blocks from `next` on that have pages in swap,
    /// each with its number of resident pages, and then becomes a `FetchAround`.
    Scan { next: usize, found: Vec<(usize, Block)>, budget: u64 },
    /// Fetches `blocks`, starting with the last, until `budget` bytes have been fetched.
    FetchAround { blocks: Vec<(usize, Block)>, budget: u64 },
}

impl Pager {
    pub fn next_due(&self) -> Option<Millis> {
        if self.task.is_some() { Some(0) } else { self.watch.next_due() }
    }
}

impl Discarder {
    /// Reads a new request or limit from [`Self::paging`], and sets up the task for it.
    /// [`Self::run_due_work`] carries the task out.
    pub fn update_paging(&mut self, now: Instant) {
        let clock = self.advance_clock(now);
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

    /// Whether a burst of refaults should start a fetch.
    fn fetches_on_refault(&self, now: Instant) -> bool {
        self.paging.limit(now).map_or(self.pager.is_paged_out, |limit| limit.on_refault)
    }

    /// Checks for refaults if that is due, and works on the current task for one time slice.
    pub(super) fn run_pager(&mut self, now: Instant) {
        if self.pager.task.is_none() && self.pager.next_due().is_some_and(|due| due <= self.clock) {
            self.watch_for_refaults(now);
        }
        if self.pager.task.is_none() {
            return;
        }
        let started = Instant::now();
        let has_spare_memory = host::has_spare_memory();
        while started.elapsed() < TIME_SLICE
            && let Some(task) = self.pager.task.take()
        {
            let limit = self.paging.limit(now).map_or(u64::MAX, |limit| limit.bytes);
            self.pager.task = self.step(task, has_spare_memory && limit > 0);
        }
    }

    fn watch_for_refaults(&mut self, now: Instant) {
        let budget = self.pager.watch.poll(self.clock);
        let is_allowed = self.fetches_on_refault(now);
        if let Some(budget) = budget.filter(|_| is_allowed) {
            self.pager.task = Some(Task::Scan { next: 0, found: Vec::new(), budget });
        } else if !is_allowed && !self.pager.is_paged_out {
            self.pager.watch.stop();
        }
    }

    /// Does one block's worth of a task, and returns the task that is left.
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
            Task::Scan { next, mut found, budget } if may_fetch => {
                let Some(block) = self.ram.block_from(next) else {
                    // The blocks that the guest has touched most are fetched first.
                    found.sort_unstable();
                    return Some(Task::FetchAround { blocks: found, budget });
                };
                let pages = self.ram.page_map(self.ram.block_run(block));
                let in_swap = pages.filter(|pages| pages.swapped_runs().next().is_some());
                found.extend(in_swap.map(|pages| (pages.resident(), block)));
                Some(Task::Scan { next: block.0 + 1, found, budget })
            }
            Task::FetchAround { mut blocks, budget: budget @ 1.. }
                if may_fetch && !blocks.is_empty() =>
            {
                let budget = budget.saturating_sub(self.fetch(blocks.pop()?.1));
                Some(Task::FetchAround { blocks, budget })
            }
            Task::Scan { .. } | Task::FetchAround { .. } => {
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

    /// Pages a block out, and returns how many bytes have left memory. The kernel refuses to page
    /// out a block that is mlocked.
    fn page_out(&mut self, block: Block) -> u64 {
        let run = self.ram.block_run(block);
        // A jail has no page map. `mincore` does not tell the swap cache from mapped pages.
        let mapped = |this: &Self| match this.ram.page_map(run) {
            Some(pages) => pages.resident(),
            None => this.ram.mincore(run).count(run),
        };
        let before = mapped(self);
        // Page out only a clone's private copies, because other clones share the snapshot's page
        // cache.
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
        // If nothing has moved, a cgroup's swap limit may have refused the pages. The kernel has
        // split the huge page by then, so collapse it again.
        if moved == 0 && bytes(before) == run.bytes() {
            self.schedule_collapse(block);
        }
        moved
    }

    /// Maps the pages of a memfd block that `MADV_WILLNEED` has read from swap, and returns how
    /// many bytes were not among the `mapped` pages before. Swapped shmem pages have no entry in
    /// `pagemap`, so they can only be found with `mincore`, once they have been read. Pages whose
    /// read from disk is still in flight stay in the swap cache.
    fn map_swap_cache(&mut self, block: Block, mapped: usize) -> u64 {
        let mincore = self.ram.mincore_block(block);
        for run in mincore.resident_runs() {
            let _ = self.ram.hint(run, Hint::Populate);
        }
        let fetched = bytes(mincore.count(self.ram.block_run(block)).saturating_sub(mapped));
        self.paging.add_fetched(fetched);
        fetched
    }

    /// Faults in the pages of a block that are in swap, and returns their size in bytes. Pages that
    /// the guest has given up stay discarded, so the block gets a huge page only if it has no such
    /// page.
    fn fetch(&mut self, block: Block) -> u64 {
        let run = self.ram.block_run(block);
        // `MADV_WILLNEED` starts all the reads from swap at once. It is skipped on a snapshot's
        // mapping, where it would also read the file's holes.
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
        if fetched + bytes(pages.resident()) == run.bytes()
            && self.ledger.entry(block).ballooned == 0
        {
            self.ledger.entry(block).split |= fetched > 0 && self.ram.kind(block).uses_thp();
            self.collapse_if_refilled(block);
            // A collapse fails if the guest faults on the block at that moment, so it gets a second
            // try.
            if self.ledger.entry(block).split {
                self.schedule_collapse(block);
            }
        }
        fetched
    }
}
