//! One virtqueue, as a device sees it.

use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use rustix::thread::sched_getaffinity;
use virtio_bindings::virtio_ring::VRING_AVAIL_F_NO_INTERRUPT;
use virtio_queue::{DescriptorChain, Queue, QueueOwnedT, QueueT};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use crate::{Fault, Link};

/// About what a kick and a wake-up cost, so watching in vain at worst doubles that.
const LINGER: Duration = Duration::from_micros(30);

/// The descriptors of one request. Their addresses are the guest's word, and not yet checked.
pub type Chain<'m> = DescriptorChain<&'m GuestMemoryMmap>;

/// A queue whose rings are known to lie in RAM, or one that the driver has not set up, which is
/// always empty.
pub struct Ring {
    index: usize,
    queue: Option<Queue>,
    link: Arc<Link>,
    unannounced: bool,
    /// A request has been answered since the last [`Self::linger`] gave up.
    is_busy: bool,
}

impl Ring {
    pub(crate) fn new(index: usize, queue: Option<Queue>, link: Arc<Link>) -> Self {
        Self { index, queue, link, unannounced: false, is_busy: false }
    }

    /// Whether the driver has set it up.
    pub fn is_ready(&self) -> bool {
        self.queue.is_some()
    }

    pub(crate) fn disable(&mut self) {
        self.queue = None;
    }

    /// Takes the next request.
    pub fn pop<'m>(&mut self, memory: &'m GuestMemoryMmap) -> Result<Option<Chain<'m>>, Fault> {
        let Some(queue) = &mut self.queue else { return Ok(None) };
        Ok(queue.iter(memory).map_err(|_| Fault::BadIndex(self.index))?.next())
    }

    /// Answers a request, into whose buffers `written` bytes were put. The driver may not notice
    /// until [`Self::announce`].
    pub fn answer(
        &mut self,
        memory: &GuestMemoryMmap,
        head: u16,
        written: u32,
    ) -> Result<(), Fault> {
        let Some(queue) = &mut self.queue else { return Ok(()) };
        (self.unannounced, self.is_busy) = (true, true);
        queue.add_used(memory, head, written).map_err(|_| Fault::BadIndex(self.index))
    }

    /// Interrupts the driver if there are new answers, unless it has asked not to be.
    pub fn announce(&mut self, memory: &GuestMemoryMmap) {
        if let Some(queue) = &self.queue
            && std::mem::take(&mut self.unannounced)
        {
            // The driver must see the answers before we read whether it wants to be told.
            fence(Ordering::SeqCst);
            let flags = memory.load(GuestAddress(queue.avail_ring()), Ordering::Relaxed);
            if u32::from(u16::from_le(flags.unwrap_or(0))) & VRING_AVAIL_F_NO_INTERRUPT == 0 {
                self.link.buffers_used();
            }
        }
    }

    /// Answers up to `limit` requests, each with what `handle` says that it wrote, and returns
    /// whether more may be waiting.
    pub fn drain<'m>(
        &mut self,
        memory: &'m GuestMemoryMmap,
        limit: usize,
        mut handle: impl FnMut(Chain<'m>) -> u32,
    ) -> Result<bool, Fault> {
        self.drain_while(memory, limit, |chain| Some(handle(chain)))
    }

    /// Likewise, but a request for which `handle` returns `None` stays queued, and ends the turn.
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
                self.queue.iter_mut().for_each(Queue::go_to_previous_position);
                break;
            };
            self.answer(memory, head, written)?;
            served += 1;
        }
        self.announce(memory);
        Ok(served == limit)
    }

    /// If a request was just answered, watches a moment for the next, and returns whether it came.
    ///
    /// A driver with one request in flight spends most of its time on kicks and on our waking up. So
    /// it is told not to kick until a watch comes to nothing. A device that calls this must call it
    /// before it sleeps, and take another turn if it returns `true`.
    pub fn linger(&mut self, memory: &GuestMemoryMmap) -> bool {
        static HAS_SPARE_CPU: LazyLock<bool> =
            LazyLock::new(|| sched_getaffinity(None).is_ok_and(|cpus| cpus.count() > 1));
        let Some(queue) = self.queue.as_mut().filter(|_| self.is_busy && *HAS_SPARE_CPU) else {
            return false;
        };
        // The rings were checked when the driver started the device, so neither call can fail.
        let _ = queue.disable_notification(memory);
        let started = Instant::now();
        while started.elapsed() < LINGER {
            if has_requests(queue, memory) {
                return true;
            }
            std::hint::spin_loop();
        }
        self.is_busy = false;
        queue.enable_notification(memory).unwrap_or(false)
    }

    pub(crate) fn has_requests(&self, memory: &GuestMemoryMmap) -> bool {
        self.queue.as_ref().is_some_and(|queue| has_requests(queue, memory))
    }
}

fn has_requests(queue: &Queue, memory: &GuestMemoryMmap) -> bool {
    queue.avail_idx(memory, Ordering::Acquire).is_ok_and(|index| index.0 != queue.next_avail())
}
