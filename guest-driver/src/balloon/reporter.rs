//! Free page reporting: passes over the free lists, one batch at a time.

use core::time::Duration;

use lock_api::RawMutex;
use virtio_drivers::Hal;
use virtio_drivers::transport::Transport;

use super::DeviceError;
use super::channel::Channel;
use super::guest::Guest;
use super::pacing::{Decision, Pacer, Pacing};
use crate::allocator::lend::{BATCH, Batch, Pass};

struct Running {
    pass: Pass,
    pages: u64,
    retaken_at_start: u64,
}

pub(super) struct Reporter<H: Hal> {
    channel: Channel<H, BATCH>,
    pacer: Pacer,
    running: Option<Running>,
    batch: Option<Batch>,
}

impl<H: Hal> Reporter<H> {
    pub fn new(
        transport: &mut impl Transport,
        queue: u16,
        pacing: Pacing,
    ) -> Result<Self, DeviceError> {
        let channel = Channel::new(transport, queue)?;
        Ok(Self { channel, pacer: Pacer::new(pacing), running: None, batch: None })
    }

    /// Adds the pages that the device has acknowledged to `reported`.
    pub fn poll<R: RawMutex>(
        &mut self,
        guest: &Guest<'_, '_, R>,
        transport: &mut impl Transport,
        now: Duration,
        reported: &mut u64,
    ) -> Result<Option<Duration>, DeviceError> {
        if self.channel.is_answered(now)?
            && let Some(batch) = &self.batch
        {
            // SAFETY: the batch is still on loan, and gives the same buffers as when it was sent.
            unsafe {
                self.channel.collect(&[], &mut guest.buffers(batch)[..batch.blocks().len()])
            }?;
            guest.allocator.lock().end_report(batch, true);
            *reported += u64::from(batch.pages());
            self.batch = None;
            // An allocation may be waiting for these very blocks. It gets its turn before the next
            // batch goes out.
            return Ok(Some(now));
        }

        while self.batch.is_none() {
            let mut buddy = guest.allocator.lock();
            let Some(running) = &mut self.running else {
                let signals = buddy.signals();
                match self.pacer.decide(now, signals) {
                    Decision::Wait(until) => return Ok(until),
                    Decision::Watch => buddy.watch_surplus(),
                    Decision::Start(scope) => {
                        let pass = buddy.plan(scope);
                        self.running =
                            Some(Running { pass, pages: 0, retaken_at_start: signals.retaken });
                    }
                }
                continue;
            };
            let Some(batch) = buddy.lend_for_report(&mut running.pass) else {
                self.pacer.pass_ended(now, running.pages, running.retaken_at_start);
                self.running = None;
                continue;
            };
            drop(buddy);

            running.pages += u64::from(batch.pages());
            let batch = &*self.batch.insert(batch);
            let deadline = Some(now.saturating_add(guest.config.timeout));
            // SAFETY: the batch stays on loan until it is collected or the device has been reset.
            unsafe {
                let buffers = &mut guest.buffers(batch)[..batch.blocks().len()];
                self.channel.send(transport, &[], buffers, deadline)
            }?;
        }
        Ok(self.channel.deadline())
    }

    /// Takes back an unanswered batch from a device that has been reset.
    pub fn abandon<R: RawMutex>(self, guest: &Guest<'_, '_, R>) {
        if let Some(batch) = &self.batch {
            guest.allocator.lock().end_report(batch, false);
        }
    }
}
