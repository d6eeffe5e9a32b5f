//! virtio-fs, which carries a guest's FUSE requests to the server of its volumes.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ebb_memory::GuestRam;
use ebb_share::limits::MAX_MESSAGE_BYTES;
use ebb_share::protocol::OutHeader;
use ebb_share::{Outcome, Server, Ticket, Volumes, shows_activity};
use ebb_virtio::{
    Buffers, Chain, Description, Device, Fault, MAX_BUFFERS, Notifiers, Request, Ring,
};
use virtio_bindings::virtio_ids::VIRTIO_ID_FS;
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};
use zerocopy::IntoBytes;

use super::{Activity, Backend, DeviceId, IoStatus, MachineDevice};

/// The name by which the guest mounts the device.
const TAG: &[u8] = b"ebb";
const TAG_FIELD_BYTES: usize = 36;
/// The queue for ordinary requests. The one before it has those that forget nodes.
const REQUEST_QUEUE: usize = 1;
/// The most requests that are taken from a queue before the guest is told of their replies.
const REQUESTS_PER_BATCH: usize = 16;

/// A virtio-fs device.
pub struct Share {
    ram: Arc<GuestRam>,
    activity: Arc<Activity>,
    server: Server,
    wakeup: Arc<OwnedFd>,
    /// A copy of the current request, which the guest cannot change while the server reads it.
    request: Vec<u8>,
    parked: BTreeMap<Ticket, Parked>,
}

/// Where the reply to a parked request goes.
struct Parked {
    queue: usize,
    head: u16,
    /// The address of each byte of the reply, since the driver may divide its buffer in any way.
    addresses: Vec<GuestAddress>,
}

/// The ID of a machine's virtio-fs device.
pub fn device_id() -> DeviceId {
    DeviceId::only("volumes")
}

/// Creates the device that serves `volumes`.
pub fn device(volumes: Volumes, ram: Arc<GuestRam>, io: &IoStatus) -> Share {
    Share {
        ram,
        activity: Arc::clone(&io.activity),
        wakeup: volumes.lock_waits().wakeup(),
        server: Server::new(volumes),
        request: vec![0; MAX_MESSAGE_BYTES],
        parked: BTreeMap::new(),
    }
}

impl Share {
    /// Serves one batch of a queue's requests, and returns whether more may be waiting.
    fn serve_queue(&mut self, queue: usize, ring: &mut Ring, now: Instant) -> Result<bool, Fault> {
        let memory = self.ram.memory();
        for _ in 0..REQUESTS_PER_BATCH {
            let Some(chain) = ring.pop(memory)? else { return Ok(false) };
            let head = chain.head_index();
            let Request { readable, mut writable } =
                Request::with_readable(memory, self.ram.readable(), chain.clone())
                    .ok_or(Fault::BadRequest)?;
            let request = copy_request(&readable, &mut self.request);
            if shows_activity(request) {
                self.activity.record();
            }
            match self.server.handle(request, now) {
                Outcome::Done(reply) => {
                    ring.add_used(memory, head, super::used_length(writable.write(reply)))?;
                }
                Outcome::Parked(ticket) => {
                    let addresses = reply_addresses(chain);
                    self.parked.insert(ticket, Parked { queue, head, addresses });
                }
            }
        }
        Ok(true)
    }

    fn answer_parked(&mut self, rings: &mut [Ring], now: Instant) -> Result<(), Fault> {
        let memory = self.ram.memory();
        for (ticket, reply) in self.server.finish_waits(now) {
            let Some(Parked { queue, head, addresses }) = self.parked.remove(&ticket) else {
                continue;
            };
            for (&byte, &address) in reply.as_bytes().iter().zip(&addresses) {
                memory.write_obj(byte, address).map_err(|_| Fault::BadRequest)?;
            }
            rings[queue].add_used(memory, head, super::used_length(addresses.len()))?;
            self.activity.record();
        }
        Ok(())
    }
}

/// Copies as much of a request as fits into `buffer`.
fn copy_request<'a>(request: &Buffers<'_>, buffer: &'a mut [u8]) -> &'a [u8] {
    let mut length = 0;
    for slice in request.slices() {
        length += slice.copy_to(&mut buffer[length..]);
    }
    &buffer[..length]
}

/// The addresses for a reply that is only a header.
fn reply_addresses(chain: Chain<'_>) -> Vec<GuestAddress> {
    let buffers = chain.take(MAX_BUFFERS.into()).filter(|buffer| buffer.is_write_only());
    let addresses = buffers.flat_map(|buffer| {
        (0..buffer.len()).map(move |offset| buffer.addr().0.saturating_add(offset.into()))
    });
    addresses.map(GuestAddress).take(size_of::<OutHeader>()).collect()
}

impl MachineDevice for Share {
    fn id(&self) -> DeviceId {
        device_id()
    }

    fn set_backend(&mut self, backend: Backend, _: &Notifiers) -> anyhow::Result<()> {
        match backend {
            Backend::Volume(index, volume) => self.server.set_volume(index, volume.as_ref()),
            other => other.refuse(&self.id()),
        }
    }
}

impl Device for Share {
    fn describe(&self) -> Description {
        let mut config = TAG.to_vec();
        config.resize(TAG_FIELD_BYTES, 0);
        // The number of request queues.
        config.extend(1u32.to_le_bytes());
        Description {
            name: "volumes".into(),
            id: VIRTIO_ID_FS,
            features: super::INDIRECT_DESCRIPTORS,
            queue_sizes: vec![MAX_BUFFERS; REQUEST_QUEUE + 1],
            config: Arc::new(config),
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.ram.memory()
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        if rings.is_empty() {
            // A device that has failed can answer nothing, so it must hold no locks.
            self.reset();
            return Ok(None);
        }
        let mut has_more = false;
        for (queue, ring) in rings.iter_mut().enumerate() {
            has_more |= self.serve_queue(queue, ring, now)?;
        }
        self.answer_parked(rings, now)?;
        rings.iter_mut().for_each(|ring| ring.signal_used_queue(self.ram.memory()));
        self.server.drop_cached_files(now);
        has_more = has_more || rings[REQUEST_QUEUE].busy_poll(self.ram.memory());
        Ok(if has_more { Some(now) } else { self.server.next_due(now) })
    }

    fn input(&self) -> Option<Arc<OwnedFd>> {
        Some(Arc::clone(&self.wakeup))
    }

    fn reset(&mut self) {
        self.server.reset();
        self.parked.clear();
    }
}
