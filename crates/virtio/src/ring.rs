//! One virtqueue, as a device sees it.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustix::thread::sched_getaffinity;
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::{Fault, Notifiers};

/// About the cost of a notification and a wake-up, so an unsuccessful poll at most doubles that cost.
const BUSY_POLL_TIME: Duration = Duration::from_micros(30);

/// The descriptors of one request. Addresses are guest-controlled and not yet validated.
pub type Chain<'m> = DescriptorChain<&'m GuestMemoryMmap>;

/// A queue whose rings are known to lie in RAM, or one that the driver has not set up, which is
/// always empty.
pub struct Ring {
    index: usize,
    queue: Option<Queue>,
    notifiers: Arc<Notifiers>,
    needs_signal: bool,
    /// A request has been completed since the last [`Self::busy_poll`] gave up.
    is_busy: bool,
}

impl Ring {
    pub(crate) fn new(index: usize, queue: Option<Queue>, notifiers: Arc<Notifiers>) -> Self {
        Self { index, queue, notifiers, needs_signal: false, is_busy: false }
    }

    /// Whether the driver has set it up.
    pub fn is_ready(&self) -> bool {
        self.queue.is_some()
    }

    pub(crate) fn state(&self) -> Option<QueueState> {
        self.queue.as_ref().map(Queue::state)
    }

    /// A snapshot may have been taken while [`Self::busy_poll`] had notifications suppressed. This makes the next
    /// one end that.
    pub(crate) fn assume_busy(&mut self) {
        self.is_busy = true;
    }

    /// Tells the driver whether to notify the device of new buffers. Returns whether one is waiting that it is wanted for.
    pub fn want_notifications(&mut self, memory: &GuestMemoryMmap, is_wanted: bool) -> bool {
        let Some(queue) = &mut self.queue else { return false };
        if is_wanted {
            queue.enable_notification(memory).unwrap_or(false)
        } else {
            let _ = queue.disable_notification(memory);
            false
        }
    }

    /// The number of requests that the driver has ever queued, modulo 65,536.
    pub fn offered(&self, memory: &GuestMemoryMmap) -> Option<u16> {
        Some(self.queue.as_ref()?.avail_idx(memory, Ordering::Acquire).ok()?.0)
    }

    pub(crate) fn disable(&mut self) {
        self.queue = None;
    }

    /// Takes the next request.
    pub fn pop<'m>(&mut self, memory: &'m GuestMemoryMmap) -> Result<Option<Chain<'m>>, Fault> {
        let Some(queue) = &mut self.queue else { return Ok(None) };
        Ok(queue.iter(memory).map_err(|_| Fault::BadIndex(self.index))?.next())
    }

    /// Undoes the last [`Self::pop`] that has not been undone yet.
    pub fn put_back(&mut self) {
        self.queue.iter_mut().for_each(Queue::go_to_previous_position);
    }

    /// Adds a request to the used ring, with the number of bytes written to its buffers. The driver may
    /// not notice until [`Self::signal_used_queue`].
    pub fn add_used(
        &mut self,
        memory: &GuestMemoryMmap,
        head: u16,
        written: u32,
    ) -> Result<(), Fault> {
        let Some(queue) = &mut self.queue else { return Ok(()) };
        self.needs_signal = true;
        self.is_busy = true;
        queue.add_used(memory, head, written).map_err(|_| Fault::BadIndex(self.index))
    }

    /// Interrupts the driver if the used ring has new entries, unless it has suppressed interrupts.
    pub fn signal_used_queue(&mut self, memory: &GuestMemoryMmap) {
        if let Some(queue) = &self.queue
            && std::mem::take(&mut self.needs_signal)
        {
            // The driver must see the used ring before we read whether it wants an interrupt.
            fence(Ordering::SeqCst);
            let flags = memory.load(GuestAddress(queue.avail_ring()), Ordering::Relaxed);
            if u32::from(u16::from_le(flags.unwrap_or(0))) & VRING_AVAIL_F_NO_INTERRUPT == 0 {
                self.notifiers.signal_used_queue();
            }
        }
    }

    /// Completes up to `limit` requests. `handle` returns the number of bytes that it wrote for each.
    /// Returns whether more may be waiting.
    pub fn drain<'m>(
        &mut self,
        memory: &'m GuestMemoryMmap,
        limit: usize,
        mut handle: impl FnMut(Chain<'m>) -> u32,
    ) -> Result<bool, Fault> {
        self.drain_while(memory, limit, |chain| Some(handle(chain)))
    }

    /// Like [`Self::drain`], but if `handle` returns `None`, that request stays queued and the call ends.
    pub fn drain_while<'m>(
        &mut self,
        memory: &'m GuestMemoryMmap,
        limit: usize,
        mut handle: impl FnMut(Chain<'m>) -> Option<u32>,
    ) -> Result<bool, Fault> {
        let mut served = 0;
        while served < limit
            && let Some(chain) = self.pop(memory)?
        {
            let head = chain.head_index();
            let Some(written) = handle(chain) else {
                self.put_back();
                break;
            };
            self.add_used(memory, head, written)?;
            served += 1;
        }
        self.signal_used_queue(memory);
        Ok(served == limit)
    }

    /// If a request was just completed, polls the available ring briefly. Returns whether another came.
    ///
    /// A driver with one request in flight spends most of its time on notifications and on waiting for
    /// this thread to wake. So notifications are suppressed until a poll finds nothing. A device that uses
    /// this must call it before each sleep, and serve its queues again if it returns `true`.
    pub fn busy_poll(&mut self, memory: &GuestMemoryMmap) -> bool {
        static HAS_SPARE_CPU: LazyLock<bool> =
            LazyLock::new(|| sched_getaffinity(None).is_ok_and(|cpus| cpus.count() > 1));
        let Some(queue) = self.queue.as_mut().filter(|_| self.is_busy) else {
            return false;
        };
        // The rings were checked when the driver started the device, so neither call can fail.
        if *HAS_SPARE_CPU {
            let _ = queue.disable_notification(memory);
        }
        let started = Instant::now();
        while *HAS_SPARE_CPU && started.elapsed() < BUSY_POLL_TIME {
            if has_requests(queue, memory) {
                return true;
            }
            std::hint::spin_loop();
        }
        self.is_busy = false;
        queue.enable_notification(memory).unwrap_or(false)
    }

    /// Whether the driver has queued a request that has not been taken.
    pub fn has_requests(&self, memory: &GuestMemoryMmap) -> bool {
        self.queue.as_ref().is_some_and(|queue| has_requests(queue, memory))
    }
}

fn has_requests(queue: &Queue, memory: &GuestMemoryMmap) -> bool {
    queue.avail_idx(memory, Ordering::Acquire).is_ok_and(|index| index.0 != queue.next_avail())
}
