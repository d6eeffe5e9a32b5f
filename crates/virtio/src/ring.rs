//! One virtqueue, as a device sees it.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustix::thread::sched_getaffinity;
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueState, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::{Fault, Notifiers};

/// How long [`Ring::busy_poll`] spins. This is about the cost of a notification and a wake-up, so
/// an unsuccessful poll at most doubles that cost.
const BUSY_POLL_TIME: Duration = Duration::from_micros(30);

/// The descriptors of one request. Addresses are guest-controlled and not yet validated.
pub type Chain<'m> = DescriptorChain<&'m GuestMemoryMmap>;

/// A virtqueue whose rings have been checked to lie in RAM. A queue that the driver has not set up
/// is represented too, and is always empty.
pub struct Ring {
    index: usize,
    queue: Option<Queue>,
    notifiers: Arc<Notifiers>,
    /// Whether the used ring has entries that the driver has not been interrupted for.
    needs_signal: bool,
    /// Whether a request has been completed since [`Self::busy_poll`] last timed out.
    is_busy: bool,
}

impl Ring {
    pub(crate) fn new(index: usize, queue: Option<Queue>, notifiers: Arc<Notifiers>) -> Self {
        Self { index, queue, notifiers, needs_signal: false, is_busy: false }
    }

    /// Whether the driver has set the queue up.
    pub fn is_ready(&self) -> bool {
        self.queue.is_some()
    }

    pub(crate) fn state(&self) -> Option<QueueState> {
        self.queue.as_ref().map(Queue::state)
    }

    /// Makes the next [`Self::busy_poll`] run, and so enable notifications again. A restore needs
    /// this, because the snapshot may have been taken while polling had them suppressed.
    pub(crate) fn assume_busy_polling(&mut self) {
        self.is_busy = true;
    }

    /// Enables or suppresses the driver's notifications of new buffers.
    ///
    /// When enabling them, this returns whether a buffer is available already, since no
    /// notification may come for that one. When suppressing them, it returns `false`.
    pub fn set_notifications_enabled(
        &mut self,
        memory: &GuestMemoryMmap,
        is_enabled: bool,
    ) -> bool {
        let Some(queue) = &mut self.queue else { return false };
        if is_enabled {
            queue.enable_notification(memory).unwrap_or(false)
        } else {
            let _ = queue.disable_notification(memory);
            false
        }
    }

    /// The available ring's index: the number of requests that the driver has ever queued, modulo
    /// 65,536.
    pub fn avail_index(&self, memory: &GuestMemoryMmap) -> Option<u16> {
        Some(self.queue.as_ref()?.avail_idx(memory, Ordering::Acquire).ok()?.0)
    }

    pub(crate) fn disable(&mut self) {
        self.queue = None;
    }

    /// Takes the next request from the available ring.
    pub fn pop<'m>(&mut self, memory: &'m GuestMemoryMmap) -> Result<Option<Chain<'m>>, Fault> {
        let Some(queue) = &mut self.queue else { return Ok(None) };
        Ok(queue.iter(memory).map_err(|_| Fault::BadIndex(self.index))?.next())
    }

    /// Returns the most recently popped request to the available ring. Call it repeatedly to undo
    /// several calls of [`Self::pop`].
    pub fn undo_pop(&mut self) {
        self.queue.iter_mut().for_each(Queue::go_to_previous_position);
    }

    /// Adds a request to the used ring, with the number of bytes written to its buffers. The driver
    /// may not notice until [`Self::signal_used_queue`].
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

    /// Completes up to `limit` requests. `handle` returns the number of bytes that it wrote for
    /// each. Returns whether more may be waiting.
    pub fn drain<'m>(
        &mut self,
        memory: &'m GuestMemoryMmap,
        limit: usize,
        mut handle: impl FnMut(Chain<'m>) -> u32,
    ) -> Result<bool, Fault> {
        self.drain_while(memory, limit, |chain| Some(handle(chain)))
    }

    /// Like [`Self::drain`], but if `handle` returns `None`, that request stays queued and the call
    /// ends.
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
                self.undo_pop();
                break;
            };
            self.add_used(memory, head, written)?;
            served += 1;
        }
        self.signal_used_queue(memory);
        Ok(served == limit)
    }

    /// If a request was just completed, polls the available ring briefly. Returns whether another
    /// came.
    ///
    /// A driver with one request in flight spends most of its time on notifications and on waiting
    /// for this thread to wake. So notifications are suppressed until a poll finds nothing. A
    /// device that uses this must call it before each sleep, and serve its queues again if it
    /// returns `true`.
    pub fn busy_poll(&mut self, memory: &GuestMemoryMmap) -> bool {
        // On a single CPU the driver cannot run while this thread spins, so polling is pointless.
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
