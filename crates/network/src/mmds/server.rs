//! MMDS on one interface: which frames are its own, and the ARP and TCP in those.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet,
    Ipv4Repr, TcpPacket,
};

use super::connection::{Connection, PORT};
use super::{Responder, Settings, Store};
use crate::outbox::{Frame, Outbox};
use crate::packets::answer_arp;
use crate::stack::Stack;

/// The most connections that a guest has at once on one interface. It is Firecracker's limit.
pub const MAX_CONNECTIONS: usize = 30;
/// At the limit, a new connection replaces one that has been silent for this long.
const REPLACEABLE_AFTER: Duration = Duration::from_secs(10);
/// How much of a frame [`Server::claims`] needs.
pub const JUDGED_BYTES: usize = 64;
/// Firecracker's address, which guests may have in a static neighbour entry.
const MAC: EthernetAddress = EthernetAddress([0x06, 0x01, 0x23, 0x45, 0x67, 0x01]);
/// Where an IPv4 header has its destination, and an ARP packet its target.
const IP_DESTINATION: usize = 16;
const ARP_TARGET: usize = 24;

/// The server on one of a guest's interfaces. It has no thread. Its owner passes it frames, calls
/// [`Self::poll`], delivers what it has queued, and comes back at [`Self::next_poll`].
pub struct Server {
    address: Ipv4Addr,
    responder: Responder,
    stack: Stack,
    outbox: Outbox,
    /// Each connection, by the guest's end of it.
    connections: BTreeMap<SocketAddrV4, Connection>,
}

impl Server {
    /// Creates a server for the data of `store`.
    pub fn new(settings: Settings, store: Store, now: Instant) -> Self {
        let mut outbox = Outbox::new(MAC);
        Self {
            address: settings.address,
            responder: Responder::new(settings, store),
            stack: Stack::new(&mut outbox, now),
            outbox,
            connections: BTreeMap::new(),
        }
    }

    /// Whether a frame is for the server's address. `head` is its first [`JUDGED_BYTES`], or all of a
    /// shorter one.
    ///
    /// That includes frames that the server does not answer. A host strips VLAN tags with the ID 0,
    /// so this looks behind tags, and claims a frame with so many that they hide its address.
    pub fn claims(&self, head: &[u8]) -> bool {
        let is_cut = head.len() >= JUDGED_BYTES;
        let mut rest = head.get(ETHERNET_HEADER_LEN - 2..).unwrap_or_default();
        let address = loop {
            rest = match rest {
                [0x81, 0x00, _, _, inner @ ..] | [0x88, 0xa8, _, _, inner @ ..] => inner,
                [0x08, 0x00, packet @ ..] => break packet.get(IP_DESTINATION..),
                [0x08, 0x06, packet @ ..] => break packet.get(ARP_TARGET..),
                [_, _, _, _, ..] => return false,
                _ => return is_cut,
            };
        };
        address
            .and_then(<[u8]>::first_chunk)
            .map_or(is_cut, |found| *found == self.address.octets())
    }

    /// Processes a frame of the guest's. Its checksums are ignored, and it may be longer than the
    /// MTU. It is dropped if the guest has left many frames unread.
    pub fn send(&mut self, frame: &[u8], now: Instant) {
        let frame = EthernetFrame::new_checked(frame).ok();
        let Some(frame) = frame.filter(|_| self.outbox.has_room_for_answers()) else { return };
        match frame.ethertype() {
            EthernetProtocol::Arp => {
                answer_arp(&mut self.outbox, frame.payload(), |wanted| wanted == self.address);
            }
            EthernetProtocol::Ipv4 => {
                self.outbox.guest_mac = frame.src_addr();
                self.send_ip(frame.payload(), now);
            }
            _ => {}
        }
    }

    fn send_ip(&mut self, bytes: &[u8], now: Instant) {
        let packet = Ipv4Packet::new_unchecked(bytes);
        // Parsing checks the lengths, and refuses fragments.
        let Ok(header) = Ipv4Repr::parse(&packet, &ChecksumCapabilities::ignored()) else { return };
        let is_own = header.dst_addr == self.address && header.next_header == IpProtocol::Tcp;
        let Some(segment) = TcpPacket::new_checked(packet.payload()).ok().filter(|_| is_own) else {
            return;
        };
        let guest = SocketAddrV4::new(header.src_addr, segment.src_port());
        let is_to_port = segment.dst_port() == PORT;
        let is_repeated = self
            .connections
            .get(&guest)
            .is_some_and(|known| known.opened_by == segment.seq_number());
        if is_to_port
            && segment.syn()
            && !segment.ack()
            && !is_repeated
            && self.make_room_for(guest, now)
        {
            self.connections.insert(guest, Connection::new(now, segment.seq_number()));
        }
        match self.connections.get_mut(&guest).filter(|_| is_to_port) {
            None => self.stack.input(&mut self.outbox, now, None, bytes),
            Some(connection) if connection.endpoint.is_plausible(segment.seq_number()) => {
                connection.heard_at = now;
                self.stack.input(&mut self.outbox, now, Some(&mut connection.endpoint), bytes);
            }
            Some(_) => {}
        }
    }

    /// Whether a new connection from `guest` is within the limit. A guest that uses a port again has
    /// given its last connection from there up.
    fn make_room_for(&mut self, guest: SocketAddrV4, now: Instant) -> bool {
        self.connections.remove(&guest);
        if self.connections.len() == MAX_CONNECTIONS
            && let Some((&oldest, connection)) =
                self.connections.iter().min_by_key(|(_, one)| one.heard_at)
            && now >= connection.heard_at + REPLACEABLE_AFTER
        {
            self.connections.remove(&oldest);
        }
        self.connections.len() < MAX_CONNECTIONS
    }

    /// Answers the requests that have arrived, and queues the segments that are due. Returns whether
    /// a frame is queued for the guest.
    pub fn poll(&mut self, now: Instant) -> bool {
        self.connections.retain(|_, connection| {
            if !self.outbox.has_room_for_data() {
                return true;
            }
            connection.serve(&self.responder, now);
            self.stack.output(&mut self.outbox, now, &mut connection.endpoint);
            !connection.is_over()
        });
        !self.outbox.is_empty()
    }

    /// Removes the oldest frame that is queued for the guest.
    pub fn receive(&mut self) -> Option<Frame<'_>> {
        self.outbox.pop()
    }

    /// When to poll again even if no frame is sent or received. This is `None` once the server has had
    /// no connection for a moment, and while it waits for the guest to take its frames.
    pub fn next_poll(&mut self, now: Instant) -> Option<Instant> {
        if !self.outbox.has_room_for_data() {
            return None;
        }
        let timers =
            self.connections.values().filter_map(|one| self.stack.next_output(now, &one.endpoint));
        timers.chain(self.outbox.free_if_idle(now)).min()
    }
}
