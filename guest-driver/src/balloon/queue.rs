//! A virtqueue with at most one request in flight, and a deadline for its completion.

use core::marker::PhantomData;
use core::ptr::NonNull;
use core::sync::atomic::{Ordering, fence};
use core::time::Duration;

use virtio_drivers::queue::VirtQueue;
use virtio_drivers::transport::Transport;
use virtio_drivers::{BufferDirection, Hal, PhysAddr};

use super::DeviceError;
use crate::PAGE_SIZE;

pub(super) struct RequestQueue<H: Hal, const SIZE: usize> {
    queue: VirtQueue<H, SIZE>,
    index: u16,
    in_flight: Option<InFlight>,
}

#[derive(Clone, Copy)]
struct InFlight {
    /// What the used ring will identify the request by.
    token: u16,
    deadline: Option<Duration>,
}

impl<H: Hal, const SIZE: usize> RequestQueue<H, SIZE> {
    pub fn new(transport: &mut impl Transport, index: u16) -> Result<Self, DeviceError> {
        Ok(Self { queue: VirtQueue::new(transport, index, false, false)?, index, in_flight: None })
    }

    pub fn is_busy(&self) -> bool {
        self.in_flight.is_some()
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.in_flight?.deadline
    }

    /// Adds a request to the queue, and notifies the device unless it has suppressed that.
    ///
    /// # Safety
    ///
    /// The buffers must stay valid and untouched until [`Self::pop_used`] takes them back or the
    /// device has been reset.
    pub unsafe fn send<'a>(
        &mut self,
        transport: &mut impl Transport,
        inputs: &[&'a [u8]],
        outputs: &mut [&'a mut [u8]],
        deadline: Option<Duration>,
    ) -> Result<(), DeviceError> {
        // SAFETY: the caller keeps the buffers valid for as long as the device has them.
        let token = unsafe { self.queue.add(inputs, outputs) }?;
        self.in_flight = Some(InFlight { token, deadline });
        // The device must see the new request before we read its notification suppression flag.
        fence(Ordering::SeqCst);
        if self.queue.should_notify() {
            transport.notify(self.index);
        }
        Ok(())
    }

    /// Whether the request in flight is in the used ring. A completion that arrives after the
    /// deadline still counts if it is there when this is called.
    pub fn is_completed(&self, now: Duration) -> Result<bool, DeviceError> {
        match (self.queue.peek_used(), self.in_flight) {
            (Some(used), Some(request)) if used == request.token => Ok(true),
            (Some(_), _) => Err(DeviceError::WrongAnswer),
            (None, _) if self.deadline().is_some_and(|deadline| now >= deadline) => {
                Err(DeviceError::NoAnswer)
            }
            (None, _) => Ok(false),
        }
    }

    /// Pops a completed request from the used ring, which releases its buffers.
    ///
    /// # Safety
    ///
    /// The buffers must be those that were sent.
    pub unsafe fn pop_used<'a>(
        &mut self,
        inputs: &'a [&'a [u8]],
        outputs: &'a mut [&'a mut [u8]],
    ) -> Result<(), DeviceError> {
        let token = self.in_flight.take().ok_or(DeviceError::WrongAnswer)?.token;
        // SAFETY: the caller passes the buffers that this token was issued for.
        unsafe { self.queue.pop_used(token, inputs, outputs) }?;
        Ok(())
    }
}

/// A queue that copies each message into its own DMA page, so that the driver can be moved while a
/// message is in flight. It must not be dropped until the device has been reset.
pub(super) struct MessageQueue<H: Hal> {
    queue: RequestQueue<H, 2>,
    page: DmaPage<H>,
    len: usize,
}

impl<H: Hal> MessageQueue<H> {
    pub fn new(transport: &mut impl Transport, index: u16) -> Result<Self, DeviceError> {
        Ok(Self { page: DmaPage::new()?, queue: RequestQueue::new(transport, index)?, len: 0 })
    }

    pub fn deadline(&self) -> Option<Duration> {
        self.queue.deadline()
    }

    /// Sends `records`. There must be at least one, and they must fit in a page.
    pub fn send<const N: usize>(
        &mut self,
        transport: &mut impl Transport,
        records: impl Iterator<Item = [u8; N]>,
        deadline: Option<Duration>,
    ) -> Result<(), DeviceError> {
        assert!(!self.queue.is_busy(), "the device still has the page");
        // SAFETY: the page is ours and initialised, and the device does not have it.
        let page = unsafe { self.page.start.as_mut() };
        let mut len = 0;
        for (slot, record) in page.as_chunks_mut::<N>().0.iter_mut().zip(records) {
            *slot = record;
            len += N;
        }
        self.len = len;
        // SAFETY: the page is written only when nothing is in flight, and outlives the device's
        // use.
        unsafe { self.queue.send(transport, &[&page[..self.len]], &mut [], deadline) }
    }

    /// Pops the previous message if it has completed, and returns whether another can be sent.
    pub fn is_free(&mut self, now: Duration) -> Result<bool, DeviceError> {
        if self.queue.is_completed(now)? {
            // SAFETY: the page is ours and initialised, and `len` has not changed since it was
            // sent.
            unsafe { self.queue.pop_used(&[&self.page.start.as_ref()[..self.len]], &mut []) }?;
        }
        Ok(!self.queue.is_busy())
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
