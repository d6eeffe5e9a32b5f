//! virtio-net on a tap device. Packets pass between the two untouched, offload header and all, so
//! checksums and segmentation are left to whichever kernel can put them off the longest.

mod tap;

use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ebb_memory::GuestRam;
use ebb_virtio::{Buffers, Description, Device, Fault, MAX_BUFFERS, Request, Ring};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;
use vm_memory::GuestMemoryMmap;

use super::vectored::{Direction, transfer};
use crate::config::Interface;

const PACKETS_PER_TURN: usize = 64;
/// The largest packet that segmentation offload makes, with its headers.
const MAX_PACKET_BYTES: usize = 65_562;
/// Where the header says how many buffers a received packet takes.
const BUFFER_COUNT_OFFSET: usize = 10;
const SEND_OFFLOADS: [u32; 3] = [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6];
/// Each feature by which the guest takes unfinished packets, and the tap's flag for it.
const RECEIVE_OFFLOADS: [(u32, u32); 3] = [
    (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
];

pub struct Net {
    ram: Arc<GuestRam>,
    interface: Interface,
    tap: Arc<OwnedFd>,
    /// The guest has a buffer ready, and the tap has nothing for it yet.
    awaits_packet: bool,
    is_tap_gone: bool,
}

impl Net {
    pub fn open(interface: &Interface, ram: Arc<GuestRam>) -> anyhow::Result<Self> {
        Ok(Self::new(interface, tap::open(&interface.tap)?, ram))
    }

    /// `tap` is anything that carries packets and does not block.
    pub fn new(interface: &Interface, tap: OwnedFd, ram: Arc<GuestRam>) -> Self {
        let (interface, tap) = (interface.clone(), Arc::new(tap));
        Self { ram, interface, tap, awaits_packet: false, is_tap_gone: false }
    }

    /// The length of the next packet, or `None` if there is none. A buffer that cannot take a packet
    /// goes back empty.
    fn receive(&mut self, mut buffers: Buffers<'_>) -> Option<usize> {
        if buffers.len() <= tap::HEADER_BYTES.into() {
            return Some(0);
        }
        match transfer(&*self.tap, Direction::ToGuest, &buffers, None) {
            Ok(length) => {
                buffers.split_off_front(BUFFER_COUNT_OFFSET);
                buffers.write(&1u16.to_le_bytes());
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
            // The link's status and the number of queue pairs come between the two.
            config: Arc::new([&mac.0[..], &[0; 4], &mtu.unwrap_or(0).to_le_bytes()].concat()),
        }
    }

    fn memory(&self) -> &GuestMemoryMmap {
        self.ram.memory()
    }

    fn activate(&mut self, features: u64, _: &[Ring]) {
        let taken = RECEIVE_OFFLOADS.iter().filter(|(feature, _)| features & 1 << feature != 0);
        // The tap refuses segmentation without checksums, which no driver may ask for.
        let _ = tap::set_offloads(&self.tap, taken.map(|(_, flag)| flag).sum())
            .or_else(|_| tap::set_offloads(&self.tap, 0));
    }

    fn serve(&mut self, rings: &mut [Ring], now: Instant) -> Result<Option<Instant>, Fault> {
        self.awaits_packet = false;
        let [incoming, outgoing] = rings else { return Ok(None) };
        let ram = Arc::clone(&self.ram);
        let memory = ram.memory();

        let mut more = outgoing.drain(memory, PACKETS_PER_TURN, |chain| {
            if let Some(packet) = Request::new(memory, chain)
                .filter(|packet| packet.readable.len() <= MAX_PACKET_BYTES)
            {
                // A network may drop what it cannot carry.
                let _ = transfer(&*self.tap, Direction::FromGuest, &packet.readable, None);
            }
            0
        })?;
        if !self.is_tap_gone {
            more |= incoming.drain_while(memory, PACKETS_PER_TURN, |chain| {
                let length = Request::new(memory, chain)
                    .map_or(Some(0), |request| self.receive(request.writable));
                length.map(super::used_length)
            })?;
        }
        Ok(more.then_some(now))
    }

    fn input(&self) -> Option<Arc<OwnedFd>> {
        self.awaits_packet.then(|| Arc::clone(&self.tap))
    }
}
