//! Inflating and deflating: following the host's target, and giving way when memory runs out.

use core::time::Duration;

use lock_api::RawMutex;
use virtio_drivers::Hal;
use virtio_drivers::transport::Transport;

use super::DeviceError;
use super::channel::Mailbox;
use super::guest::Guest;
use crate::Order;
use crate::allocator::lend::Batch;

const TARGET_OFFSET: usize = 0;
const ACTUAL_OFFSET: usize = 4;
/// Linux sends no more than this, so no more can be expected of a device.
const FRAMES_PER_MESSAGE: u32 = 256;
/// How long the balloon leaves a guest alone that has no memory to spare.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Inflate,
    Deflate,
    /// A deflation for an allocation that is waiting.
    Relieve,
}

struct Transfer {
    direction: Direction,
    batch: Batch,
    sent: u32,
}

pub(super) struct Resizer<H: Hal> {
    inflate: Mailbox<H>,
    deflate: Mailbox<H>,
    transfer: Option<Transfer>,
    target: u32,
    actual: u32,
    starved: Option<Order>,
    inflate_after: Duration,
}

impl<H: Hal> Resizer<H> {
    pub fn new(transport: &mut impl Transport) -> Result<Self, DeviceError> {
        transport.write_config_space(ACTUAL_OFFSET, 0u32)?;
        Ok(Self {
            inflate: Mailbox::new(transport, 0)?,
            deflate: Mailbox::new(transport, 1)?,
            transfer: None,
            target: 0,
            actual: 0,
            starved: None,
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

    /// `starved` is the order of an allocation that is waiting for the balloon.
    pub fn poll<R: RawMutex>(
        &mut self,
        guest: &Guest<'_, '_, R>,
        transport: &mut impl Transport,
        now: Duration,
        starved: Option<Order>,
    ) -> Result<Option<Duration>, DeviceError> {
        self.starved = self.starved.max(starved);
        if self.transfer.is_none() {
            self.transfer = self.begin(guest, now);
        }
        let Some(transfer) = &mut self.transfer else {
            return Ok((self.actual < self.target).then_some(self.inflate_after));
        };

        let mailbox = match transfer.direction {
            Direction::Inflate => &mut self.inflate,
            Direction::Deflate | Direction::Relieve => &mut self.deflate,
        };
        if !mailbox.is_free(now)? {
            return Ok(mailbox.deadline());
        }
        let pages = transfer.batch.pages();
        if transfer.sent < pages {
            let blocks = transfer.batch.blocks().iter();
            let frames =
                blocks.flat_map(|block| block.frame.0..block.frame.0 + block.order.pages());
            let frames = frames.skip(transfer.sent as usize).take(FRAMES_PER_MESSAGE as usize);
            let deadline = Some(now.saturating_add(guest.config.timeout));
            mailbox.send(transport, frames.map(u32::to_le_bytes), deadline)?;
            transfer.sent += FRAMES_PER_MESSAGE;
            return Ok(deadline);
        }

        match transfer.direction {
            Direction::Inflate => {
                guest.allocator.lock().end_inflation(&transfer.batch);
                self.actual += pages;
            }
            Direction::Deflate | Direction::Relieve => {
                guest.take_back_from_balloon(&transfer.batch);
                self.actual -= pages;
                // Whoever is still short after this will ask again.
                let was_needed =
                    self.starved.take().is_some() || transfer.direction == Direction::Relieve;
                if was_needed {
                    self.inflate_after = now + RETRY;
                }
            }
        }
        self.transfer = None;
        transport.write_config_space(ACTUAL_OFFSET, self.actual.to_le())?;
        Ok(Some(now))
    }

    fn begin<R: RawMutex>(&mut self, guest: &Guest<'_, '_, R>, now: Duration) -> Option<Transfer> {
        let excess = self.actual.saturating_sub(self.target);
        let (direction, batch) = if let Some(order) = self.starved.take() {
            let pages = excess.max(order.max(Order::PAGEBLOCK).pages());
            (Direction::Relieve, guest.allocator.lock().lend_for_deflation(pages)?)
        } else if excess > 0 {
            (Direction::Deflate, guest.allocator.lock().lend_for_deflation(excess)?)
        } else if self.actual < self.target && now >= self.inflate_after {
            let batch = guest.allocator.lock().lend_for_inflation(self.target - self.actual);
            if batch.is_none() {
                self.inflate_after = now + RETRY;
            }
            (Direction::Inflate, batch?)
        } else {
            return None;
        };
        Some(Transfer { direction, batch, sent: 0 })
    }

    /// Takes every page back from a device that has been reset.
    pub fn abandon<R: RawMutex>(self, guest: &Guest<'_, '_, R>) {
        let next = || guest.allocator.lock().lend_for_deflation(u32::MAX);
        let in_transit = self.transfer.map(|transfer| transfer.batch);
        for batch in in_transit.into_iter().chain(core::iter::from_fn(next)) {
            guest.take_back_from_balloon(&batch);
        }
    }
}
