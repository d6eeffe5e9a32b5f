//! Free page reporting: passes over the free lists, one batch at a time.

use core::time::Duration;

use lock_api::RawMutex;
use virtio_drivers::Hal;
use virtio_drivers::transport::Transport;

use super::DeviceError;
use super::guest::Guest;
use super::pacing::{Decision, Pacer, Pacing};
use super::queue::RequestQueue;
use crate::allocator::isolate::{BATCH, Batch, Pass};

/// A reporting pass that is in progress.
struct Running {
    pass: Pass,
    pages: u64,
    reused_at_start: u64,
}

pub(super) struct Reporter<H: Hal> {
    queue: RequestQueue<H, BATCH>,
    pacer: Pacer,
    running: Option<Running>,
    /// The blocks of the report in flight.
    batch: Option<Batch>,
}

impl<H: Hal> Reporter<H> {
    pub fn new(
        transport: &mut impl Transport,
        index: u16,
        pacing: Pacing,
    ) -> Result<Self, DeviceError> {
        let queue = RequestQueue::new(transport, index)?;
        Ok(Self { queue, pacer: Pacer::new(pacing), running: None, batch: None })
    }

    /// Takes a completed report off the used ring, or sends the next one. Adds the pages that the
    /// device has acknowledged to `reported`, and returns when to poll again.
    pub fn poll<R: RawMutex>(
        &mut self,
        guest: &Guest<'_, '_, R>,
        transport: &mut impl Transport,
        now: Duration,
        reported: &mut u64,
    ) -> Result<Option<Duration>, DeviceError> {
        if self.queue.is_completed(now)?
            && let Some(batch) = &self.batch
        {
            // SAFETY: the batch is still isolated, and gives the same buffers as when it was sent.
            unsafe { self.queue.pop_used(&[], &mut guest.buffers(batch)[..batch.blocks().len()]) }?;
            guest.allocator.lock().end_report(batch, true);
            *reported += u64::from(batch.pages());
            self.batch = None;
            // An allocation may be waiting for these blocks. Return, so that it can run before the
            // next batch is isolated.
            return Ok(Some(now));
        }

        while self.batch.is_none() {
            let mut buddy = guest.allocator.lock();
            let Some(running) = &mut self.running else {
                let signals = buddy.signals();
                match self.pacer.decide(now, signals) {
                    Decision::Wait(until) => return Ok(until),
                    Decision::ResetSurplus => buddy.reset_surplus(),
                    Decision::Start(scope) => {
                        let pass = buddy.plan(scope);
                        self.running =
                            Some(Running { pass, pages: 0, reused_at_start: signals.reused });
                    }
                }
                continue;
            };
            let Some(batch) = buddy.isolate_for_report(&mut running.pass) else {
                self.pacer.pass_ended(now, running.pages, running.reused_at_start);
                self.running = None;
                continue;
            };
            drop(buddy);

            running.pages += u64::from(batch.pages());
            let batch = &*self.batch.insert(batch);
            let deadline = Some(now.saturating_add(guest.config.timeout));
            // SAFETY: the batch stays isolated until it is completed or the device has been reset.
            unsafe {
                let buffers = &mut guest.buffers(batch)[..batch.blocks().len()];
                self.queue.send(transport, &[], buffers, deadline)
            }?;
        }
        Ok(self.queue.deadline())
    }

    /// Puts the batch in flight back on the free lists, after the device has been reset.
    pub fn release_pages<R: RawMutex>(self, guest: &Guest<'_, '_, R>) {
        if let Some(batch) = &self.batch {
            guest.allocator.lock().end_report(batch, false);
        }
    }
}
