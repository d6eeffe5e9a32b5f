//! virtio-net on a tap device. The tap uses the same offload header as virtio-net, so checksums and
//! segmentation are left to whichever kernel handles the packet last.

mod header;
mod tap;

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use ebb_memory::GuestRam;
use ebb_virtio::{Buffers, Description, Device, Fault, MAX_BUFFERS, Notifiers, Request, Ring};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use vm_memory::{GuestMemoryMmap, VolatileSlice};

use self::header::Negotiated;
pub use self::tap::attach as attach_tap;
use super::activity::FRAME_HEAD_BYTES;
use super::vectored::{Direction, transfer, transfer_slices};
use super::{Activity, Backend, DeviceId, IoStatus, MachineDevice, NetTotals, RateLimiter};
use crate::config::Interface;

const PACKETS_PER_BATCH: usize = 64;
/// The largest packet that segmentation offload makes, with its headers.
const MAX_PACKET_BYTES: usize = 65_562;
const SEND_OFFLOADS: [u32; 3] = [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6];
/// Each receive offload feature, with the tap flag that enables it.
const RECEIVE_OFFLOADS: [(u32, u32); 3] = [
    (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
];

/// A virtio-net device.
pub struct Net {
    ram: Arc<GuestRam>,
    interface: Interface,
    tap: Arc<OwnedFd>,
    totals: Arc<NetTotals>,
    activity: Arc<Activity>,
    rx_limiter: RateLimiter,
    tx_limiter: RateLimiter,
    negotiated: Negotiated,
    /// Whether the guest has a receive buffer ready, and the tap had no packet for it. The tap is
    /// polled only then.
    awaits_packet: bool,
    /// Whether the last packet that was read from the tap was dropped.
    has_dropped: bool,
    /// Whether the tap device has been deleted on the host.
    is_tap_gone: bool,
}

impl Net {
    /// The ID of the interface that the user calls `name`.
    pub fn id_of(name: &str) -> DeviceId {
        DeviceId::named("net", name)
    }

    /// Creates the device on `tap`, which may be any non-blocking, packet-oriented file descriptor.
    pub fn new(interface: &Interface, tap: OwnedFd, ram: Arc<GuestRam>, io: &IoStatus) -> Self {
        Self {
            ram,
            totals: Arc::clone(&io.net_totals),
            activity: Arc::clone(&io.activity),
            rx_limiter: RateLimiter::new(interface.rx_limit),
            tx_limiter: RateLimiter::new(interface.tx_limit),
            interface: interface.clone(),
            tap: Arc::new(tap),
            negotiated: Negotiated::default(),
            awaits_packet: false,
            has_dropped: false,
            is_tap_gone: false,
        }
    }

    /// Writes one packet, with its virtio-net header, to the tap. An oversized packet is dropped.
    fn transmit(&mut self, mut packet: Buffers<'_>) {
        let length = packet.len();
        if length > MAX_PACKET_BYTES {
            return;
        }
        // A packet that the tap rejects is dropped, as on a real network.
        let _ = transfer(&*self.tap, Direction::FromGuest, &packet, None);
        self.tx_limiter.charge(length);
        self.totals.sent.fetch_add(length as u64, Relaxed);
        packet.split_off_front(header::BYTES);
        if let Some(head) = packet.read() {
            self.activity.record_frame(head);
        }
    }

    /// Reads one packet into `buffers` and returns its length, or `None` if the tap was empty or
    /// the packet was dropped. A buffer that is too small for any packet is completed with length
    /// 0.
    fn receive(&mut self, mut buffers: Buffers<'_>) -> Option<usize> {
        let capacity = buffers.len();
        if capacity <= header::BYTES {
            return Some(0);
        }
        let mut guest_header = buffers.split_off_front(header::BYTES);
        // The tap silently truncates a packet that is too long. To detect that, the read gets one
        // spare byte after the guest's buffers: a packet that reaches it did not fit.
        let mut header = [0; header::BYTES];
        let mut spare = [0];
        let [head, tail] = [&mut header[..], &mut spare].map(VolatileSlice::from);
        let slices = [head].into_iter().chain(buffers.slices().copied()).chain([tail]);
        match transfer_slices(&*self.tap, Direction::ToGuest, slices, None) {
            Ok(length) => {
                let head = buffers.read::<FRAME_HEAD_BYTES>();
                let ether_type = head.map(|head| u16::from_be_bytes([head[12], head[13]]));
                let frame_bytes = length.checked_sub(header::BYTES).filter(|_| length <= capacity);
                let header = frame_bytes
                    .and_then(|bytes| self.negotiated.header_for(header, bytes, ether_type));
                self.has_dropped = header.is_none();
                guest_header.write(&header?);
                if let Some(head) = head {
                    self.activity.record_frame(head);
                }
                self.rx_limiter.charge(length);
                self.totals.received.fetch_add(length as u64, Relaxed);
                Some(length)
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                self.awaits_packet = true;
                None
            }
            Err(error) if error.raw_os_error() == Some(libc::EBADFD) => {
                tracing::warn!(
                    "the tap device {:?} has been deleted, and the guest has lost that network",
                    self.interface.tap
                );
                self.is_tap_gone = true;
                None
            }
            _ => Some(0),
        }
    }
}

impl MachineDevice for Net {
    fn id(&self) -> DeviceId {
        Self::id_of(&self.interface.id)
    }

    fn set_backend(&mut self, backend: Backend, _: &Notifiers) -> anyhow::Result<()> {
        let Backend::NetLimits { rx, tx } = backend else { return backend.refuse(&self.id()) };
        self.rx_limiter.set(rx);
        self.tx_limiter.set(tx);
        Ok(())
    }
}

impl Device for Net {
    fn describe(&self) -> Description {
        let Interface { mac, mtu, .. } = self.interface;
        let bits = SEND_OFFLOADS.into_iter().chain(RECEIVE_OFFLOADS.map(|(feature, _)| feature));
        let bits = bits.chain([VIRTIO_NET_F_MAC]).chain(mtu.map(|_| VIRTIO_NET_F_MTU));
        Description {
            name: format!("net {}", self.interface.tap.escape_debug()),
            id: VIRTIO_ID_NET,
            features: bits.fold(super::INDIRECT_DESCRIPTORS, |features, bit| features | 1 << bit),
            queue_sizes: vec![MAX_BUFFERS; 2],
            // The zeros between the MAC and the MTU are `status` and `max_virtqueue_pairs`.
            config: Arc::new([&mac.0[..], &[0; 4], &mtu.unwrap_or(0).to_le_bytes()].concat()),
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.ram.memory()
    }

    fn activate(&mut self, features: u64, _: &[Ring]) {
        self.negotiated = Negotiated::new(features, self.interface.mtu);
        let accepted = RECEIVE_OFFLOADS.iter().filter(|(feature, _)| features & 1 << feature != 0);
        // The tap rejects TSO without checksum offload, a combination that the specification
        // forbids too.
        let _ = tap::set_offloads(&self.tap, accepted.map(|(_, flag)| flag).sum())
            .or_else(|_| tap::set_offloads(&self.tap, 0));
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        self.awaits_packet = false;
        let [rx, tx] = rings else { return Ok(None) };
        let ram = Arc::clone(&self.ram);
        let memory = ram.memory();

        let mut tx_blocked_until = None;
        let mut rx_blocked_until = None;
        let mut more = tx.drain_while(memory, PACKETS_PER_BATCH, |chain| {
            tx_blocked_until = self.tx_limiter.blocked_until(now);
            if tx_blocked_until.is_some() {
                return None;
            }
            if let Some(request) = Request::with_readable(memory, ram.readable(), chain) {
                self.transmit(request.readable);
            }
            Some(0)
        })?;
        if !self.is_tap_gone {
            more |= rx.drain_while(memory, PACKETS_PER_BATCH, |chain| {
                rx_blocked_until = self.rx_limiter.blocked_until(now);
                if rx_blocked_until.is_some() {
                    return None;
                }
                let Some(request) = Request::new(memory, chain) else { return Some(0) };
                self.receive(request.writable).map(super::used_length)
            })?;
            // After a dropped packet the buffer is still queued, and the tap may have another.
            more |= std::mem::take(&mut self.has_dropped);
        }
        Ok([more.then_some(now), tx_blocked_until, rx_blocked_until].into_iter().flatten().min())
    }

    fn input(&self) -> Option<Arc<OwnedFd>> {
        self.awaits_packet.then(|| Arc::clone(&self.tap))
    }
}
