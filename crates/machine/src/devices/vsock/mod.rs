//! virtio-vsock, with Unix sockets on the host's side. This file moves packets through the queues.

mod connection;
pub mod packet;
mod switch;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_memory::GuestRam;
use ebb_snapshot::format::DeviceState;
use ebb_virtio::{Buffers, Description, Fault, MAX_BUFFERS, Notifiers, Request, Ring};
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use vm_memory::GuestMemoryMmap;
use zerocopy::IntoBytes;

use self::connection::Connection;
use self::packet::{HEADER_BYTES, Header, Operation};
use self::switch::Switch;
pub use self::switch::{Host, MAX_CONNECTIONS};
use super::{Backend, DeviceId, IoStatus, MachineDevice, used_length};

/// The most packets taken from the guest in a batch, and the most reads of host sockets.
const STEPS_PER_TURN: usize = 32;
/// Linux's receive buffers are 4 KiB each, so one read of a socket fills many.
const SLICES_PER_READ: usize = 64;
const MAX_PAYLOAD_BYTES: usize = 64 << 10;

/// The event that makes a driver drop its connections, and keep its listeners.
const TRANSPORT_RESET: u32 = 0;
const RESET_TIMEOUT: Duration = Duration::from_secs(2);

/// The reset of a clone's transport.
#[derive(Clone, Copy)]
enum TransportReset {
    Due,
    /// The driver queues another event buffer once it has dropped its connections. One that was made before then
    /// would be dropped too, so no packet moves until that happens, or until the deadline.
    Sent {
        offered: Option<u16>,
        deadline: Instant,
    },
}

/// A virtio-vsock device.
pub struct Device {
    ram: Arc<GuestRam>,
    cid: u64,
    switch: Switch,
    transport_reset: Option<TransportReset>,
}

/// A buffer that the guest has offered for a packet.
struct Slot<'m> {
    head: u16,
    header: Buffers<'m>,
    payload: Buffers<'m>,
}

/// The guest's receive queue.
struct Inbox<'a, 'm> {
    ring: &'a mut Ring,
    memory: &'m GuestMemoryMmap,
    cid: u64,
}

impl<'m> Inbox<'_, 'm> {
    /// Takes a buffer, of which at most `limit` bytes will be used for data.
    fn take(&mut self, limit: usize) -> Result<Option<Slot<'m>>, Fault> {
        let Some(chain) = self.ring.pop(self.memory)? else { return Ok(None) };
        let head = chain.head_index();
        let buffers = Request::new(self.memory, chain).map(|request| request.writable);
        let mut buffers =
            buffers.filter(|buffers| buffers.len() > HEADER_BYTES).ok_or(Fault::BadRequest)?;
        let header = buffers.split_off_front(HEADER_BYTES);
        let payload = buffers.split_off_front(limit.min(MAX_PAYLOAD_BYTES));
        Ok(Some(Slot { head, header, payload }))
    }

    fn complete(&mut self, mut slot: Slot<'m>, header: Header) -> Result<(), Fault> {
        slot.header.write(Header { dst_cid: self.cid.into(), ..header }.as_bytes());
        self.ring.add_used(self.memory, slot.head, used_length(HEADER_BYTES) + header.len.get())
    }

    fn send_control(&mut self, header: impl FnOnce() -> Header) -> Result<(), Fault> {
        self.take(0)?.map_or(Ok(()), |slot| self.complete(slot, header()))
    }

    fn send_data(&mut self, connection: &mut Connection) -> Result<(), Fault> {
        let mut slots = Vec::new();
        let mut slices = 0;
        let mut credit = connection.credit();
        while credit > 0
            && slices < SLICES_PER_READ
            && let Some(slot) = self.take(credit)?
        {
            credit -= slot.payload.len();
            slices += slot.payload.slices().count();
            slots.push(slot);
        }
        if slots.is_empty() {
            return Ok(());
        }
        let buffers: Vec<_> =
            slots.iter().flat_map(|slot| slot.payload.slices().copied()).collect();
        let mut left = connection.read(&buffers);
        for slot in slots {
            let length = left.min(slot.payload.len());
            left -= length;
            match length {
                0 => self.ring.put_back(),
                _ => self.complete(slot, connection.send(Operation::Data, used_length(length)))?,
            }
        }
        Ok(())
    }
}

impl Device {
    /// `cid` is the guest's address.
    pub fn new(cid: u32, host: Host, ram: Arc<GuestRam>, io: &IoStatus) -> std::io::Result<Self> {
        Ok(Self {
            ram,
            cid: cid.into(),
            switch: Switch::new(host, Arc::clone(&io.activity))?,
            transport_reset: None,
        })
    }

    /// Returns when to stop waiting, if the reset is still in progress.
    fn advance_reset(&mut self, events: &mut Ring, now: Instant) -> Result<Option<Instant>, Fault> {
        let memory = self.ram.memory();
        if let Some(TransportReset::Due) = self.transport_reset {
            let offered = events.offered(memory);
            events.drain(memory, 1, |chain| {
                let event = TRANSPORT_RESET.to_le_bytes();
                used_length(
                    Request::new(memory, chain).map_or(0, |mut it| it.writable.write(&event)),
                )
            })?;
            self.transport_reset =
                Some(TransportReset::Sent { offered, deadline: now + RESET_TIMEOUT });
        }
        match self.transport_reset {
            Some(TransportReset::Sent { offered, deadline })
                if now < deadline && events.offered(memory) == offered =>
            {
                return Ok(Some(deadline));
            }
            _ => self.transport_reset = None,
        }
        Ok(None)
    }

    /// Sends the guest what is waiting for it. Returns whether it could take more of that at once.
    fn deliver(&mut self, ring: &mut Ring) -> Result<bool, Fault> {
        let memory = self.ram.memory();
        let switch = &mut self.switch;
        let mut inbox = Inbox { ring, memory, cid: self.cid };
        for _ in 0..STEPS_PER_TURN {
            if !inbox.ring.has_requests(memory) {
                return Ok(false);
            }
            if let Some(reset) = switch.resets.pop_front() {
                inbox.send_control(|| reset)?;
                continue;
            }
            let Some(token) = switch.ready.pop_front() else { return Ok(false) };
            let Some(connection) = switch.connections.get_mut(&token) else { continue };
            match connection.next_operation() {
                Some(Operation::Data) => {
                    inbox.send_data(connection)?;
                    switch.note_traffic(token);
                }
                Some(operation) => inbox.send_control(|| connection.send(operation, 0))?,
                None => {}
            }
            switch.settle(token);
        }
        Ok(true)
    }
}

/// The ID of a machine's vsock device.
pub fn device_id() -> DeviceId {
    DeviceId::only("vsock")
}

impl MachineDevice for Device {
    fn id(&self) -> DeviceId {
        device_id()
    }

    /// Connections are not saved, so this tells the clone's driver that they are gone.
    fn restore(&mut self, _: Option<&DeviceState>) -> anyhow::Result<()> {
        self.switch.skip_ports();
        self.transport_reset = Some(TransportReset::Due);
        Ok(())
    }

    fn set_backend(&mut self, backend: Backend, _: &Notifiers) -> anyhow::Result<()> {
        let Backend::VsockConnection(stream, caller) = backend else {
            return backend.refuse(&self.id());
        };
        self.switch.adopt(stream, caller);
        Ok(())
    }
}

impl ebb_virtio::Device for Device {
    fn describe(&self) -> Description {
        Description {
            name: "vsock".into(),
            id: VIRTIO_ID_VSOCK,
            features: super::INDIRECT_DESCRIPTORS,
            queue_sizes: vec![MAX_BUFFERS; 3],
            config: Arc::new(self.cid.to_le_bytes().to_vec()),
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.ram.memory()
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        let [incoming, outgoing, events] = rings else { return Ok(None) };
        if let Some(deadline) = self.advance_reset(events, now)? {
            return Ok(Some(deadline));
        }
        let ram = Arc::clone(&self.ram);
        let switch = &mut self.switch;
        let memory = ram.memory();
        switch.poll(now);
        let mut more = outgoing.drain_while(memory, STEPS_PER_TURN, |chain| {
            switch.takes_packets().then(|| {
                // A packet with no header, or with another guest's address, cannot be answered.
                if let Some(Request { mut readable, .. }) =
                    Request::with_readable(memory, ram.readable(), chain)
                    && let Some(bytes) = readable.read::<HEADER_BYTES>()
                    && let header @ Header { .. } = zerocopy::transmute!(bytes)
                    && header.src_cid.get() == self.cid
                {
                    switch.receive(header, readable, now);
                }
                0
            })
        })?;
        let was_blocked = !switch.takes_packets();
        more |= self.deliver(incoming)? || was_blocked && self.switch.takes_packets();
        // New receive buffers are of no interest until there is something to put in them.
        let has_backlog = !self.switch.ready.is_empty() || !self.switch.resets.is_empty();
        more |= incoming.want_notifications(memory, has_backlog);
        incoming.signal_used_queue(memory);
        Ok(more.then_some(now).or(self.switch.retry))
    }

    fn input(&self) -> Option<Arc<OwnedFd>> {
        self.transport_reset.is_none().then(|| Arc::clone(&self.switch.epoll))
    }

    fn reset(&mut self) {
        self.switch.reset();
        self.transport_reset = None;
    }
}
