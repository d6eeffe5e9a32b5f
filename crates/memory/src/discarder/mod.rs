//! Decides when and how memory that the guest gives up goes back to the host.

mod balloon;
mod huge;
mod report;

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_metrics::{Discards, Method, Skip, Source};
use parking_lot::Mutex;

pub use self::balloon::Timing;
use crate::advise::Shredder;
use crate::fault_around::FaultAround;
use crate::fence::Fence;
use crate::lazy::LazyBlocks;
use crate::ledger::{Ledger, Millis};
use crate::pages::{Block, Run, bytes, merge};
use crate::{Error, GuestRam};

/// The most blocks that are settled before the device gets to serve its queues again.
const BLOCKS_PER_TURN: usize = 8;

/// Each discard interrupts the guest's vCPUs, which costs more than freeing a block does. So while
/// requests keep coming, completed blocks are gathered up to this many.
const BLOCKS_PER_DISCARD: usize = 32;

/// Gives one guest's memory back. It belongs to the balloon device's thread.
pub struct Discarder {
    ram: Arc<GuestRam>,
    totals: Arc<Mutex<Discards>>,
    epoch: Instant,
    /// The latest time that it has been told.
    clock: Millis,
    shredder: Shredder,
    ledger: Ledger,
    timing: Timing,
    /// Blocks that the balloon has just come to hold whole.
    completed: Vec<Block>,
    fence: Fence,
    lazy: LazyBlocks,
    has_warned: bool,
    _fault_around: Option<FaultAround>,
}

/// Runs to discard together, and how many of their pages are resident.
#[derive(Default)]
struct Lot {
    runs: Vec<Run>,
    resident: usize,
}

impl Lot {
    fn add(&mut self, run: Run, resident: usize) {
        self.runs.push(run);
        self.resident += resident;
    }
}

impl Discarder {
    /// Takes charge of `ram`, and starts fault-around if its options ask for that.
    pub fn new(ram: Arc<GuestRam>) -> Result<Self, Error> {
        let ledger = Ledger::new(ram.blocks());
        let fault_around = (ram.options().fault_around > 1).then(|| {
            FaultAround::start(Arc::clone(&ram), ledger.pages()).map_err(Error::FaultAround)
        });
        Ok(Self {
            totals: Arc::default(),
            epoch: Instant::now(),
            clock: 0,
            shredder: Shredder::new(),
            ledger,
            timing: Timing::AtOnce,
            completed: Vec::new(),
            fence: Fence::new(ram.blocks()),
            lazy: LazyBlocks::new(ram.blocks()),
            has_warned: false,
            _fault_around: fault_around.transpose()?,
            ram,
        })
    }

    /// The RAM that it is in charge of.
    pub fn ram(&self) -> &Arc<GuestRam> {
        &self.ram
    }

    /// The running totals. The lock is never held across a system call.
    pub fn totals(&self) -> &Arc<Mutex<Discards>> {
        &self.totals
    }

    /// Has [`Self::catch_up`] drop all that is lazily freed now, as far as the host has safe means.
    pub fn drop_lazy(&mut self, now: Instant) {
        let now = self.advance(now);
        self.lazy.expire_all(now);
    }

    /// Whether [`Self::catch_up`] should be called even though more requests are waiting.
    pub fn is_behind(&mut self, now: Instant) -> bool {
        let now = self.advance(now);
        self.completed.len() >= BLOCKS_PER_DISCARD || self.next_due().is_some_and(|due| due <= now)
    }

    fn next_due(&self) -> Option<Millis> {
        self.ledger.next_due().into_iter().chain(self.lazy.next_due()).min()
    }

    /// Does a bounded amount of the work that has come due, and returns when there will be more.
    pub fn catch_up(&mut self, now: Instant) -> Option<Instant> {
        let now = self.advance(now);
        self.discard_completed();
        for _ in 0..BLOCKS_PER_TURN {
            let Some(block) = self.ledger.pop_due(now) else { break };
            self.settle(block);
        }
        for block in self.lazy.drop_due(&self.ram, now) {
            // Reclaim may split the lazily freed huge pages that it finds rewritten.
            self.mend_later(block);
        }
        Some(self.epoch + Duration::from_millis(self.next_due()?))
    }

    fn advance(&mut self, now: Instant) -> Millis {
        let now = now.duration_since(self.epoch).as_millis().try_into().unwrap_or(Millis::MAX);
        self.clock = self.clock.max(now);
        self.clock
    }

    fn skip(&self, reason: Skip, bytes: u64) {
        if bytes > 0 {
            self.totals.lock().add_skipped(reason, bytes);
        }
    }

    fn discard_now(&mut self, lot: Lot, source: Source) {
        self.discard(lot, source, Shredder::immediate(&self.ram));
    }

    fn discard(&mut self, mut lot: Lot, source: Source, method: Method) {
        if lot.runs.is_empty() {
            return;
        }
        merge(&mut lot.runs);
        let (started, mut stayed) = (Instant::now(), 0);
        self.shredder.shred(&self.ram, &lot.runs, method, |run, error| {
            let resident = run.by_block().map(|(block, part)| self.ram.presence(block).count(part));
            stayed += resident.sum::<usize>();
            if !std::mem::replace(&mut self.has_warned, true) {
                tracing::warn!(
                    "cannot give guest memory back: {error}; further failures are only counted, in \
                     ebb_discard_skipped_bytes_total"
                );
            }
        });
        let freed = bytes(lot.resident.saturating_sub(stayed));
        self.totals.lock().add_discarded(source, method, freed, started.elapsed());
        self.skip(Skip::Failed, bytes(stayed));
    }
}
