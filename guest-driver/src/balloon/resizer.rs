//! Inflating and deflating the balloon to follow the host's target, and deflating it on OOM.

use core::time::Duration;

use lock_api::RawMutex;
use virtio_drivers::Hal;
use virtio_drivers::transport::Transport;

use super::DeviceError;
use super::guest::Guest;
use super::queue::MessageQueue;
use crate::Order;
use crate::allocator::isolate::Batch;

const TARGET_OFFSET: usize = 0;
const ACTUAL_OFFSET: usize = 4;
/// Linux sends at most this many frames per request, so a device may not accept more.
const FRAMES_PER_MESSAGE: u32 = 256;
/// How long inflation pauses after the guest has run short of memory.
const INFLATE_COOLDOWN: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Inflate,
    Deflate,
    /// A deflation for an allocation that is waiting.
    DeflateOnOom,
}

/// A batch on its way into or out of the balloon. It may take several requests.
struct Transfer {
    direction: Direction,
    batch: Batch,
    /// How many of the batch's frames have been sent. The last request may take this past the end.
    sent: u32,
}

pub(super) struct Resizer<H: Hal> {
    inflate: MessageQueue<H>,
    deflate: MessageQueue<H>,
    transfer: Option<Transfer>,
    target: u32,
    actual: u32,
    oom_order: Option<Order>,
    /// The balloon does not inflate before this time.
    inflate_after: Duration,
}

impl<H: Hal> Resizer<H> {
    pub fn new(transport: &mut impl Transport) -> Result<Self, DeviceError> {
        transport.write_config_space(ACTUAL_OFFSET, 0u32)?;
        Ok(Self {
            inflate: MessageQueue::new(transport, 0)?,
            deflate: MessageQueue::new(transport, 1)?,
            transfer: None,
            target: 0,
            actual: 0,
            oom_order: None,
            inflate_after: Duration::ZERO,
        })
    }

    pub fn target(&self) -> u32 {
        self.target
    }

    pub fn read_target(&mut self, transport: &impl Transport) -> Result<(), DeviceError> {
        self.target = u32::from_le(transport.read_config_space(TARGET_OFFSET)?);
        Ok(())
    }

    /// Takes the balloon one request closer to its target, and returns when to poll again.
    /// `oom_order` is the order of an allocation that is waiting for the balloon to deflate.
    pub fn poll<R: RawMutex>(
        &mut self,
        guest: &Guest<'_, '_, R>,
        transport: &mut impl Transport,
        now: Duration,
        oom_order: Option<Order>,
    ) -> Result<Option<Duration>, DeviceError> {
        self.oom_order = self.oom_order.max(oom_order);
        if self.transfer.is_none() {
            self.transfer = self.begin(guest, now);
        }
        let Some(transfer) = &mut self.transfer else {
            return Ok((self.actual < self.target).then_some(self.inflate_after));
        };

        let queue = match transfer.direction {
            Direction::Inflate => &mut self.inflate,
            Direction::Deflate | Direction::DeflateOnOom => &mut self.deflate,
        };
        if !queue.is_free(now)? {
            return Ok(queue.deadline());
        }
        let pages = transfer.batch.pages();
        if transfer.sent < pages {
            let blocks = transfer.batch.blocks().iter();
            let frames =
                blocks.flat_map(|block| block.frame.0..block.frame.0 + block.order.pages());
            let frames = frames.skip(transfer.sent as usize).take(FRAMES_PER_MESSAGE as usize);
            let deadline = Some(now.saturating_add(guest.config.timeout));
            queue.send(transport, frames.map(u32::to_le_bytes), deadline)?;
            transfer.sent += FRAMES_PER_MESSAGE;
            return Ok(deadline);
        }

        match transfer.direction {
            Direction::Inflate => {
                guest.allocator.lock().end_inflation(&transfer.batch);
                self.actual += pages;
            }
            Direction::Deflate | Direction::DeflateOnOom => {
                guest.free_deflated(&transfer.batch);
                self.actual -= pages;
                // An allocation that still fails after this will request another deflation.
                let was_needed = self.oom_order.take().is_some()
                    || transfer.direction == Direction::DeflateOnOom;
                if was_needed {
                    self.inflate_after = now + INFLATE_COOLDOWN;
                }
            }
        }
        self.transfer = None;
        transport.write_config_space(ACTUAL_OFFSET, self.actual.to_le())?;
        Ok(Some(now))
    }

    /// Chooses the next batch to inflate or deflate, if there is one.
    fn begin<R: RawMutex>(&mut self, guest: &Guest<'_, '_, R>, now: Duration) -> Option<Transfer> {
        let excess = self.actual.saturating_sub(self.target);
        let (direction, batch) = if let Some(order) = self.oom_order.take() {
            let pages = excess.max(order.max(Order::PAGEBLOCK).pages());
            (Direction::DeflateOnOom, guest.allocator.lock().take_for_deflation(pages)?)
        } else if excess > 0 {
            (Direction::Deflate, guest.allocator.lock().take_for_deflation(excess)?)
        } else if self.actual < self.target && now >= self.inflate_after {
            let batch = guest.allocator.lock().isolate_for_inflation(self.target - self.actual);
            if batch.is_none() {
                self.inflate_after = now + INFLATE_COOLDOWN;
            }
            (Direction::Inflate, batch?)
        } else {
            return None;
        };
        Some(Transfer { direction, batch, sent: 0 })
    }

    /// Returns every ballooned page to the allocator, after the device has been reset.
    pub fn release_pages<R: RawMutex>(self, guest: &Guest<'_, '_, R>) {
        let next = || guest.allocator.lock().take_for_deflation(u32::MAX);
        let in_transit = self.transfer.map(|transfer| transfer.batch);
        for batch in in_transit.into_iter().chain(core::iter::from_fn(next)) {
            guest.free_deflated(&batch);
        }
    }
}
