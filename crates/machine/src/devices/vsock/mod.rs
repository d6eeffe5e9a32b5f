//! virtio-vsock, with Unix sockets on the host's side. This file moves packets through the queues.

mod connection;
mod muxer;
pub mod packet;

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
use self::muxer::Muxer;
pub use self::muxer::{Host, MAX_CONNECTIONS};
use self::packet::{HEADER_BYTES, Header, Operation};
use super::{Backend, DeviceId, IoStatus, MachineDevice, used_length};

/// The most packets that one batch takes from the guest, and the most sends that it makes to the
/// guest. Each send is one control packet, or one read of a host socket.
const STEPS_PER_BATCH: usize = 32;
/// The most slices of guest RAM that are gathered for one read of a socket. Linux's receive buffers
/// are only 4 KiB each, so one read fills many of them.
const SLICES_PER_READ: usize = 64;
const MAX_PAYLOAD_BYTES: usize = 64 << 10;

/// `VIRTIO_VSOCK_EVENT_TRANSPORT_RESET`, which makes a driver drop its connections but keep its
/// listening sockets.
const TRANSPORT_RESET: u32 = 0;
const RESET_TIMEOUT: Duration = Duration::from_secs(2);

/// The progress of the transport reset that tells a clone's driver that its connections are gone.
#[derive(Clone, Copy)]
enum TransportReset {
    /// The event has not been sent yet.
    Due,
    /// The event has been sent. The driver would also drop a connection that is made before it has
    /// handled the event, so no packet moves until then, or until the deadline. The driver shows
    /// that it has finished by queueing another event buffer, which changes `avail_index`.
    Sent { avail_index: Option<u16>, deadline: Instant },
}

/// A virtio-vsock device.
pub struct Device {
    ram: Arc<GuestRam>,
    cid: u64,
    muxer: Muxer,
    transport_reset: Option<TransportReset>,
}

/// A buffer from the receive queue, split into the parts for a packet's header and its payload.
struct RxBuffer<'m> {
    head: u16,
    header: Buffers<'m>,
    payload: Buffers<'m>,
}

/// The guest's receive queue.
struct RxQueue<'a, 'm> {
    ring: &'a mut Ring,
    memory: &'m GuestMemoryMmap,
    cid: u64,
}

impl<'m> RxQueue<'_, 'm> {
    /// Pops a buffer, of which at most `limit` bytes will be used for the payload.
    fn take(&mut self, limit: usize) -> Result<Option<RxBuffer<'m>>, Fault> {
        let Some(chain) = self.ring.pop(self.memory)? else { return Ok(None) };
        let head = chain.head_index();
        let buffers = Request::new(self.memory, chain).map(|request| request.writable);
        let mut buffers =
            buffers.filter(|buffers| buffers.len() > HEADER_BYTES).ok_or(Fault::BadRequest)?;
        let header = buffers.split_off_front(HEADER_BYTES);
        let payload = buffers.split_off_front(limit.min(MAX_PAYLOAD_BYTES));
        Ok(Some(RxBuffer { head, header, payload }))
    }

    /// Writes the packet's header, and adds the buffer to the used ring.
    fn complete(&mut self, mut buffer: RxBuffer<'m>, header: Header) -> Result<(), Fault> {
        buffer.header.write(Header { dst_cid: self.cid.into(), ..header }.as_bytes());
        self.ring.add_used(self.memory, buffer.head, used_length(HEADER_BYTES) + header.len.get())
    }

    /// Sends a packet with no payload. `header` is called only if the guest has a buffer for it.
    fn send_control(&mut self, header: impl FnOnce() -> Header) -> Result<(), Fault> {
        let Some(buffer) = self.take(0)? else { return Ok(()) };
        self.complete(buffer, header())
    }

    /// Reads from the connection's socket straight into as many of the guest's buffers as its
    /// credit allows. Buffers that get no data go back to the queue.
    fn send_data(&mut self, connection: &mut Connection) -> Result<(), Fault> {
        let mut rx_buffers = Vec::new();
        let mut slices = 0;
        let mut credit = connection.credit();
        while credit > 0
            && slices < SLICES_PER_READ
            && let Some(buffer) = self.take(credit)?
        {
            credit -= buffer.payload.len();
            slices += buffer.payload.slices().count();
            rx_buffers.push(buffer);
        }
        if rx_buffers.is_empty() {
            return Ok(());
        }
        let destination: Vec<_> =
            rx_buffers.iter().flat_map(|buffer| buffer.payload.slices().copied()).collect();
        let mut left = connection.read(&destination);
        for buffer in rx_buffers {
            let length = left.min(buffer.payload.len());
            left -= length;
            match length {
                0 => self.ring.undo_pop(),
                _ => {
                    self.complete(buffer, connection.send(Operation::Data, used_length(length)))?
                }
            }
        }
        Ok(())
    }
}

impl Device {
    /// Creates the device. `cid` is the guest's context ID, which is its vsock address.
    pub fn new(cid: u32, host: Host, ram: Arc<GuestRam>, io: &IoStatus) -> std::io::Result<Self> {
        Ok(Self {
            ram,
            cid: cid.into(),
            muxer: Muxer::new(host, Arc::clone(&io.activity))?,
            transport_reset: None,
        })
    }

    /// Sends the transport reset event if it is due, and checks whether the driver has handled it.
    /// While the reset is still in progress, this returns its deadline.
    fn advance_reset(&mut self, events: &mut Ring, now: Instant) -> Result<Option<Instant>, Fault> {
        let memory = self.ram.memory();
        if let Some(TransportReset::Due) = self.transport_reset {
            let avail_index = events.avail_index(memory);
            events.drain(memory, 1, |chain| {
                let event = TRANSPORT_RESET.to_le_bytes();
                let Some(mut request) = Request::new(memory, chain) else { return 0 };
                used_length(request.writable.write(&event))
            })?;
            self.transport_reset =
                Some(TransportReset::Sent { avail_index, deadline: now + RESET_TIMEOUT });
        }
        match self.transport_reset {
            Some(TransportReset::Sent { avail_index, deadline })
                if now < deadline && events.avail_index(memory) == avail_index =>
            {
                return Ok(Some(deadline));
            }
            _ => self.transport_reset = None,
        }
        Ok(None)
    }

    /// Sends the guest one batch of the packets that are waiting for it. Returns whether the batch
    /// was full, in which case more may be waiting.
    fn deliver(&mut self, ring: &mut Ring) -> Result<bool, Fault> {
        let memory = self.ram.memory();
        let muxer = &mut self.muxer;
        let mut rx = RxQueue { ring, memory, cid: self.cid };
        for _ in 0..STEPS_PER_BATCH {
            if !rx.ring.has_requests(memory) {
                return Ok(false);
            }
            if let Some(reset) = muxer.resets.pop_front() {
                rx.send_control(|| reset)?;
                continue;
            }
            let Some(token) = muxer.ready.pop_front() else { return Ok(false) };
            let Some(connection) = muxer.connections.get_mut(&token) else { continue };
            match connection.next_operation() {
                Some(Operation::Data) => {
                    rx.send_data(connection)?;
                    muxer.record_activity(token);
                }
                Some(operation) => rx.send_control(|| connection.send(operation, 0))?,
                None => {}
            }
            muxer.update_connection(token);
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
        self.muxer.randomize_host_port();
        self.transport_reset = Some(TransportReset::Due);
        Ok(())
    }

    fn set_backend(&mut self, backend: Backend, _: &Notifiers) -> anyhow::Result<()> {
        let Backend::VsockConnection(stream, caller) = backend else {
            return backend.refuse(&self.id());
        };
        self.muxer.add_host_stream(stream, caller);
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
        let [rx, tx, events] = rings else { return Ok(None) };
        if let Some(deadline) = self.advance_reset(events, now)? {
            return Ok(Some(deadline));
        }
        let ram = Arc::clone(&self.ram);
        let muxer = &mut self.muxer;
        let memory = ram.memory();
        muxer.poll(now);
        let mut more = tx.drain_while(memory, STEPS_PER_BATCH, |chain| {
            if !muxer.can_receive() {
                return None;
            }
            // A packet with no header, or with another guest's address, cannot be answered, so it
            // is dropped.
            if let Some(mut request) = Request::with_readable(memory, ram.readable(), chain)
                && let Some(bytes) = request.readable.read::<HEADER_BYTES>()
            {
                let header: Header = zerocopy::transmute!(bytes);
                if header.src_cid.get() == self.cid {
                    muxer.receive(header, request.readable, now);
                }
            }
            Some(0)
        })?;
        let was_blocked = !muxer.can_receive();
        more |= self.deliver(rx)?;
        // Delivering resets may have made room for the packets that were left in the queue.
        more |= was_blocked && self.muxer.can_receive();
        // Notifications of new receive buffers are needed only while a packet is waiting for one.
        let has_backlog = !self.muxer.ready.is_empty() || !self.muxer.resets.is_empty();
        more |= rx.set_notifications_enabled(memory, has_backlog);
        rx.signal_used_queue(memory);
        Ok(more.then_some(now).or(self.muxer.retry_at))
    }

    fn input(&self) -> Option<Arc<OwnedFd>> {
        self.transport_reset.is_none().then(|| Arc::clone(&self.muxer.epoll))
    }

    fn reset(&mut self) {
        self.muxer.reset();
        self.transport_reset = None;
    }
}
