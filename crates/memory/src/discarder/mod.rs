//! Decides when and how memory that the guest gives up goes back to the host.
//!
//! `report` handles free page reports, and `balloon` handles inflation and deflation. Both collect
//! runs in a [`Batch`], which `ranges` turns into system calls. `huge` splits and collapses huge
//! pages around those discards, `clone` has what snapshots need, and `swap` pages the guest out and
//! in. Work that can wait is done by [`Discarder::run_due_work`].

mod balloon;
mod clone;
mod huge;
mod ranges;
mod report;
mod swap;

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use strum::VariantArray;

pub use self::balloon::Timing;
use self::ranges::RangeDiscarder;
use self::swap::Pager;
use crate::fault_around::FaultAround;
use crate::lazy::LazyBlocks;
use crate::ledger::Ledger;
use crate::millis::Millis;
use crate::no_huge_pages::NoHugePageRanges;
use crate::pages::{Block, Run, bytes, merge};
use crate::refill::RefillTimer;
use crate::{Discards, Error, GuestRam, Method, Paging, Skip, Source};

/// The most blocks of deferred work to process before the device serves its queues again.
const BLOCKS_PER_TURN: usize = 8;

/// Each discard interrupts the guest's vCPUs, which costs more than freeing a block does. So while
/// requests keep coming, up to this many fully ballooned blocks are batched into one discard.
const BLOCKS_PER_DISCARD: usize = 32;

/// Returns one guest's memory to the host. The balloon device's thread owns it.
pub struct Discarder {
    ram: Arc<GuestRam>,
    totals: Arc<Mutex<Discards>>,
    /// The moment from which [`Millis`] are counted.
    epoch: Instant,
    /// The latest time that a caller has passed in.
    clock: Millis,
    range_discarder: RangeDiscarder,
    ledger: Ledger,
    timing: Timing,
    /// The driver expects a page that it has given up to read as zeros.
    expects_zeros: bool,
    /// The blocks that have just become fully ballooned, and are waiting to be discarded together.
    full_blocks: Vec<Block>,
    no_huge_pages: NoHugePageRanges,
    refill: RefillTimer,
    lazy: LazyBlocks,
    paging: Arc<Paging>,
    pager: Pager,
    /// A failed discard has been logged. Later ones are only counted.
    has_warned: bool,
    _fault_around: Option<FaultAround>,
}

/// For each method: the runs to discard together, and how many of their pages are resident.
#[derive(Default)]
struct Batch([(Vec<Run>, usize); Method::VARIANTS.len()]);

impl Batch {
    fn add(&mut self, method: Method, run: Run, resident: usize) {
        let (runs, total) = &mut self.0[method as usize];
        runs.push(run);
        *total += resident;
    }
}

impl Discarder {
    /// Creates a discarder for `ram`, and starts fault-around if its options ask for that.
    pub fn new(ram: Arc<GuestRam>) -> Result<Self, Error> {
        let ledger = Ledger::new(ram.blocks());
        let fault_around = (ram.options().fault_around > 1).then(|| {
            FaultAround::start(Arc::clone(&ram), ledger.pages()).map_err(Error::FaultAround)
        });
        Ok(Self {
            totals: Arc::default(),
            epoch: Instant::now(),
            clock: 0,
            range_discarder: RangeDiscarder::new(),
            ledger,
            timing: Timing::AtOnce,
            expects_zeros: false,
            full_blocks: Vec::new(),
            no_huge_pages: NoHugePageRanges::new(ram.blocks()),
            refill: RefillTimer::default(),
            lazy: LazyBlocks::new(ram.blocks()),
            paging: Arc::default(),
            pager: Pager::default(),
            has_warned: false,
            _fault_around: fault_around.transpose()?,
            ram,
        })
    }

    /// The guest's RAM.
    pub fn ram(&self) -> &Arc<GuestRam> {
        &self.ram
    }

    /// The counters of reported, discarded and skipped memory. The lock is never held across a
    /// system call.
    pub fn totals(&self) -> &Arc<Mutex<Discards>> {
        &self.totals
    }

    /// The handle for requests to page the guest out or in.
    pub fn paging(&self) -> &Arc<Paging> {
        &self.paging
    }

    /// Makes the next [`Self::run_due_work`] reclaim all lazily freed memory, if the host can do so
    /// without swapping out live pages.
    pub fn drop_lazy(&mut self, now: Instant) {
        let now = self.advance_clock(now);
        self.lazy.expire_all(now);
    }

    /// Whether [`Self::run_due_work`] should be called even though more requests are waiting.
    pub fn has_backlog(&mut self, now: Instant) -> bool {
        let now = self.advance_clock(now);
        self.full_blocks.len() >= BLOCKS_PER_DISCARD
            || self.next_due().is_some_and(|due| due <= now)
    }

    fn next_due(&self) -> Option<Millis> {
        [
            self.ledger.next_due(),
            self.refill.next_due(),
            self.lazy.next_due(),
            self.pager.next_due(),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    /// Does a bounded amount of the work that has come due, and returns when there will be more.
    pub fn run_due_work(&mut self, now: Instant) -> Option<Instant> {
        let clock = self.advance_clock(now);
        self.discard_full_blocks();
        self.check_for_refills();
        for _ in 0..BLOCKS_PER_TURN {
            let Some(block) = self.ledger.pop_due(clock) else { break };
            self.run_deferred(block);
        }
        for block in self.lazy.drop_due(&self.ram, clock) {
            // Reclaim may split a lazily freed huge page that the guest has written to since.
            self.schedule_collapse(block);
        }
        self.run_pager(now);
        Some(self.epoch + Duration::from_millis(self.next_due()?))
    }

    /// Moves the clock forward to `now`, but never back, and returns its new value.
    fn advance_clock(&mut self, now: Instant) -> Millis {
        let now = now.duration_since(self.epoch).as_millis().try_into().unwrap_or(Millis::MAX);
        self.clock = self.clock.max(now);
        self.clock
    }

    fn count_skipped(&self, reason: Skip, bytes: u64) {
        if bytes > 0 {
            self.totals.lock().add_skipped(reason, bytes);
        }
    }

    /// Discards a batch with one group of system calls for each method, and counts the outcome.
    fn discard(&mut self, batch: Batch, source: Source) {
        for (&method, (mut runs, resident)) in Method::VARIANTS.iter().zip(batch.0) {
            if runs.is_empty() {
                continue;
            }
            merge(&mut runs);
            let started = Instant::now();
            let mut failed_pages = 0;
            let runs = self.detach_from_snapshot(runs);
            self.range_discarder.discard_ranges(&self.ram, &runs, method, |run, error| {
                for (block, part) in run.by_block() {
                    failed_pages += self.ram.mincore_block(block).count(part);
                }
                if !std::mem::replace(&mut self.has_warned, true) {
                    tracing::warn!(
                        "cannot give guest memory back: {error}; further failures are only counted, in \
                         ebb_discard_skipped_bytes_total"
                    );
                }
            });
            let freed = bytes(resident.saturating_sub(failed_pages));
            self.totals.lock().add_discarded(source, method, freed, started.elapsed());
            self.count_skipped(Skip::Failed, bytes(failed_pages));
        }
    }
}
