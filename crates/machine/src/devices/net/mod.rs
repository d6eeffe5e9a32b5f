//! virtio-net, on a tap or on the user-mode network.

mod header;
mod link;
mod mmds;
mod tap;
mod user;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ebb_memory::GuestRam;
use ebb_network::Network;
use ebb_network::mmds::Server;
use ebb_snapshot::format::DeviceState;
use ebb_virtio::{Buffers, Description, Device, Fault, MAX_BUFFERS, Notifiers, Request, Ring};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use vm_memory::GuestMemoryMmap;

use self::header::Negotiated;
use self::link::{Link, Offer, Received};
use self::mmds::MmdsLink;
use self::tap::TapLink;
pub use self::tap::attach as attach_tap;
use self::user::UserLink;
use super::{Activity, Backend, DeviceId, IoStatus, MachineDevice, NetTotals, RateLimiter};
use crate::config::Interface;

const PACKETS_PER_BATCH: usize = 64;
/// The largest packet that segmentation offload makes, with its headers.
const MAX_PACKET_BYTES: usize = 65_562;

/// A virtio-net device.
pub struct Net {
    ram: Arc<GuestRam>,
    interface: Interface,
    link: Box<dyn Link>,
    totals: Arc<NetTotals>,
    activity: Arc<Activity>,
    rx_limiter: RateLimiter,
    tx_limiter: RateLimiter,
    negotiated: Negotiated,
    /// Whether the link has dropped the last packet that it had for the guest.
    has_dropped: bool,
}

impl Net {
    /// The ID of the interface that the user calls `name`.
    pub fn id_of(name: &str) -> DeviceId {
        DeviceId::named("net", name)
    }

    /// Creates the device on `tap`, which may be any non-blocking, packet-oriented file descriptor.
    pub fn new(interface: &Interface, tap: OwnedFd, ram: Arc<GuestRam>, io: &IoStatus) -> Self {
        Self::with_link(interface, Box::new(TapLink::new(&interface.tap, tap)), ram, io)
    }

    /// Like [`Self::new`], but `server` takes the frames for its address.
    pub fn with_mmds(
        interface: &Interface,
        tap: OwnedFd,
        server: Server,
        ram: Arc<GuestRam>,
        io: &IoStatus,
    ) -> Self {
        let link = MmdsLink::new(TapLink::new(&interface.tap, tap), server);
        Self::with_link(interface, Box::new(link), ram, io)
    }

    /// Creates the device on the user-mode network.
    pub fn with_user_network(
        interface: &Interface,
        network: Network,
        ram: Arc<GuestRam>,
        io: &IoStatus,
    ) -> Self {
        Self::with_link(interface, Box::new(UserLink::new(network, interface.mac.0)), ram, io)
    }

    fn with_link(
        interface: &Interface,
        link: Box<dyn Link>,
        ram: Arc<GuestRam>,
        io: &IoStatus,
    ) -> Self {
        Self {
            ram,
            totals: Arc::clone(&io.net_totals),
            activity: Arc::clone(&io.activity),
            rx_limiter: RateLimiter::new(interface.rx_limit),
            tx_limiter: RateLimiter::new(interface.tx_limit),
            interface: interface.clone(),
            link,
            negotiated: Negotiated::default(),
            has_dropped: false,
        }
    }

    /// Sends one packet, which starts with its virtio-net header. An oversized packet is dropped.
    fn transmit(&mut self, mut packet: Buffers<'_>, now: Instant) {
        let length = packet.len();
        if length > MAX_PACKET_BYTES {
            return;
        }
        self.link.send(&packet, now);
        self.tx_limiter.charge(length);
        self.totals.sent.fetch_add(length as u64, Relaxed);
        packet.split_off_front(header::BYTES);
        if let Some(head) = packet.read() {
            self.activity.record_frame(head);
        }
    }

    /// Reads one packet into `buffers` and returns its length, or `None` if the link had none or
    /// the packet was dropped. A buffer that is too small for any packet is completed with length
    /// 0.
    fn receive(&mut self, mut buffers: Buffers<'_>) -> Option<usize> {
        if buffers.len() <= header::BYTES {
            return Some(0);
        }
        let header = buffers.split_off_front(header::BYTES);
        match self.link.receive(header, &buffers, &self.negotiated) {
            Received::Packet(length) => {
                if let Some(head) = buffers.read() {
                    self.activity.record_frame(head);
                }
                self.rx_limiter.charge(length);
                self.totals.received.fetch_add(length as u64, Relaxed);
                Some(length)
            }
            Received::Nothing => None,
            Received::Dropped => {
                self.has_dropped = true;
                None
            }
            Received::Failed => Some(0),
        }
    }
}

impl MachineDevice for Net {
    fn id(&self) -> DeviceId {
        Self::id_of(&self.interface.id)
    }

    fn save(&mut self) -> anyhow::Result<Option<DeviceState>> {
        self.link.save()
    }

    fn restore(&mut self, state: Option<&DeviceState>) -> anyhow::Result<()> {
        state.map_or(Ok(()), |state| self.link.restore(state))
    }

    fn set_backend(&mut self, backend: Backend, _: &Notifiers) -> anyhow::Result<()> {
        let Backend::NetLimits { rx, tx } = backend else { return backend.refuse(&self.id()) };
        self.rx_limiter.set(rx);
        self.tx_limiter.set(tx);
        Ok(())
    }

    fn shut_down(&mut self) {
        self.link.shut_down();
    }
}

impl Device for Net {
    fn describe(&self) -> Description {
        let Interface { mac, mtu, receive_buffers, .. } = self.interface;
        let Offer { name, offloads, receive_queue_size } = self.link.offer();
        let bits =
            offloads.into_iter().chain([VIRTIO_NET_F_MAC]).chain(mtu.map(|_| VIRTIO_NET_F_MTU));
        Description {
            name,
            id: VIRTIO_ID_NET,
            features: bits.fold(super::INDIRECT_DESCRIPTORS, |features, bit| features | 1 << bit),
            queue_sizes: vec![receive_buffers.unwrap_or(receive_queue_size), MAX_BUFFERS],
            // The zeros between the MAC and the MTU are `status` and `max_virtqueue_pairs`.
            config: Arc::new([&mac.0[..], &[0; 4], &mtu.unwrap_or(0).to_le_bytes()].concat()),
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.ram.memory()
    }

    fn activate(&mut self, features: u64, _: &[Ring]) {
        self.negotiated = Negotiated::new(features, self.interface.mtu);
        self.link.activate(&self.negotiated);
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        let [rx, tx] = rings else { return Ok(None) };
        let ram = Arc::clone(&self.ram);
        let memory = ram.memory();

        let mut tx_blocked_until = None;
        let mut rx_blocked_until = None;
        let mut is_link_full = false;
        let mut more = tx.drain_while(memory, PACKETS_PER_BATCH, |chain| {
            tx_blocked_until = self.tx_limiter.blocked_until(now);
            is_link_full = !self.link.can_send();
            if tx_blocked_until.is_some() || is_link_full {
                return None;
            }
            if let Some(request) = Request::with_readable(memory, ram.readable(), chain) {
                self.transmit(request.readable, now);
            }
            Some(0)
        })?;
        if self.link.poll(now) {
            more |= rx.drain_while(memory, PACKETS_PER_BATCH, |chain| {
                rx_blocked_until = self.rx_limiter.blocked_until(now);
                if rx_blocked_until.is_some() {
                    return None;
                }
                let Some(request) = Request::new(memory, chain) else { return Some(0) };
                self.receive(request.writable).map(super::used_length)
            })?;
            // After a dropped packet the buffer is still queued, and the link may have another.
            more |= std::mem::take(&mut self.has_dropped);
        }
        more |= is_link_full && self.link.can_send();
        let times =
            [more.then_some(now), tx_blocked_until, rx_blocked_until, self.link.next_poll()];
        Ok(times.into_iter().flatten().min())
    }

    fn input(&self) -> Option<Arc<OwnedFd>> {
        self.link.input()
    }
}
