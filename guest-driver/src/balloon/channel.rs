//! A virtqueue with at most one request in flight, and a deadline for its answer.

use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::{Ordering, fence};
use core::time::Duration;

use virtio_drivers::queue::VirtQueue;
use virtio_drivers::transport::Transport;
use virtio_drivers::{BufferDirection, Hal, PhysAddr};

use super::DeviceError;
use crate::PAGE_SIZE;

pub(super) struct Channel<H: Hal, const SIZE: usize> {
    queue: VirtQueue<H, SIZE>,
    index: u16,
    in_flight: Option<(u16, Option<Duration>)>,
}

impl<H: Hal, const SIZE: usize> Channel<H, SIZE> {
    pub fn new(transport: &mut impl Transport, index: u16) -> Result<Self, DeviceError> {
        Ok(Self { queue: VirtQueue::new(transport, index, false, false)?, index, in_flight: None })
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.in_flight?.1
    }

    /// # Safety
    ///
    /// The buffers must stay valid and untouched until [`Self::collect`] takes them back or the device
    /// has been reset.
    pub unsafe fn send<'a>(
        &mut self,
        transport: &mut impl Transport,
        inputs: &[&'a [u8]],
        outputs: &mut [&'a mut [u8]],
        deadline: Option<Duration>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller keeps the buffers valid for as long as the device has them.
        self.in_flight = Some((unsafe { self.queue.add(inputs, outputs) }?, deadline));
        // The device must see the new request before we read whether it wants to be told.
        fence(Ordering::SeqCst);
        if self.queue.should_notify() {
            transport.notify(self.index);
        }
        Ok(())
    }

    /// Whether the request in flight has been answered. An answer that comes after the deadline
    /// still counts if it is there when we look.
    pub fn is_answered(&self, now: Duration) -> Result<bool, DeviceError> {
        match (self.queue.peek_used(), self.in_flight) {
            (Some(answer), Some((token, _))) if answer == token => Ok(true),
            (Some(_), _) => Err(DeviceError::WrongAnswer),
            (None, Some((_, Some(deadline)))) if now >= deadline => Err(DeviceError::NoAnswer),
            (None, _) => Ok(false),
        }
    }

    /// Takes back the buffers of an answered request.
    ///
    /// # Safety
    ///
    /// The buffers must be those that were sent.
    pub unsafe fn collect<'a>(
        &mut self,
        inputs: &'a [&'a [u8]],
        outputs: &'a mut [&'a mut [u8]],
    ) -> Result<(), DeviceError> {
        let (token, _) = self.in_flight.take().ok_or(DeviceError::WrongAnswer)?;
        // SAFETY: the caller passes the buffers that this token was issued for.
        unsafe { self.queue.pop_used(token, inputs, outputs) }?;
        Ok(())
    }
}

/// A channel that carries short messages to the device from a page of its own, so that the driver
/// can be moved while one is in flight. It must not be dropped until the device has been reset.
pub(super) struct Mailbox<H: Hal> {
    channel: Channel<H, 2>,
    page: DmaPage<H>,
    len: usize,
}

impl<H: Hal> Mailbox<H> {
    pub fn new(transport: &mut impl Transport, index: u16) -> Result<Self, DeviceError> {
        Ok(Self { page: DmaPage::new()?, channel: Channel::new(transport, index)?, len: 0 })
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.channel.deadline()
    }

    /// Sends `records`, of which there is at least one and at most a page.
    pub fn send<const N: usize>(
        &mut self,
        transport: &mut impl Transport,
        records: impl Iterator<Item = [u8; N]>,
        deadline: Option<Duration>,
    ) -> Result<(), DeviceError> {
        assert!(!self.channel.is_busy(), "the device still has the page");
        // SAFETY: the page is ours and initialised, and the device does not have it.
        let page = unsafe { self.page.start.as_mut() };
        let slots = page.as_chunks_mut::<N>().0.iter_mut();
        self.len = N * slots.zip(records).map(|(slot, record)| *slot = record).count();
        // SAFETY: the page is written only when nothing is in flight, and outlives the device's use.
        unsafe { self.channel.send(transport, &[&page[..self.len]], &mut [], deadline) }
    }

    /// Whether the mailbox is free for the next message.
    pub fn is_free(&mut self, now: Duration) -> Result<bool, DeviceError> {
        if self.channel.is_answered(now)? {
            // SAFETY: the page is ours and initialised, and `len` has not changed since it was sent.
            unsafe { self.channel.collect(&[&self.page.start.as_ref()[..self.len]], &mut []) }?;
        }
        Ok(!self.channel.is_busy())
    }
}

struct DmaPage<H: Hal> {
    physical: PhysAddr,
    start: NonNull<[u8; PAGE_SIZE]>,
    hal: PhantomData<fn() -> H>,
}

// SAFETY: the page is plain memory that this value alone owns.
unsafe impl<H: Hal> Send for DmaPage<H> {}

impl<H: Hal> DmaPage<H> {
    fn new() -> Result<Self, DeviceError> {
        match H::dma_alloc(1, BufferDirection::DriverToDevice) {
            (0, _) => Err(virtio_drivers::Error::DmaError.into()),
            (physical, start) => Ok(Self { physical, start: start.cast(), hal: PhantomData }),
        }
    }
}

impl<H: Hal> Drop for DmaPage<H> {
    fn drop(&mut self) {
        // SAFETY: these are the values that `dma_alloc` returned, and they are given back once.
        unsafe { H::dma_dealloc(self.physical, self.start.cast(), 1) };
    }
}
