//! Runs smoltcp's TCP on one connection at a time.
//!
//! smoltcp searches a socket set for each packet, and visits all of it for each poll. So every
//! connection has a set of its own, and the cost of a packet does not grow with their number.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use smoltcp::iface::{Config, Interface, PollResult, SocketHandle, SocketSet};
use smoltcp::phy::{self, Checksum, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};
use smoltcp::time::Instant as Timestamp;
use smoltcp::wire::{
    EthernetProtocol, HardwareAddress, IPV4_HEADER_LEN, IpProtocol, Ipv4Packet, TcpPacket, TcpRepr,
    TcpSeqNumber,
};

use crate::addresses::{Flow, GUEST, MTU};
use crate::outbox::Outbox;
use crate::packets::ip_header;

/// The size of each of a connection's two buffers.
///
/// smoltcp scales the window of its own SYN, which is not meant to be scaled, and panics on data
/// that is inside that window but outside the buffer. With a size just below a power of two, the
/// buffer holds the largest window that its scale can express.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum BufferSize {
    Small = (16 << 10) - 1,
    Medium = (64 << 10) - 1,
    Large = (256 << 10) - 1,
}

/// The end of a connection that faces the guest.
pub struct Endpoint {
    set: SocketSet<'static>,
    handle: SocketHandle,
    /// The last acknowledgment number that the guest was sent.
    acknowledged: Option<TcpSeqNumber>,
}

impl Endpoint {
    pub fn new(size: BufferSize) -> Self {
        let buffer = || SocketBuffer::new(vec![0; size as usize]);
        let mut socket = Socket::new(buffer(), buffer());
        // The guest and the peer have made their own choices about batching.
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        let mut set = SocketSet::new(Vec::with_capacity(1));
        Self { handle: set.add(socket), set, acknowledged: None }
    }

    /// Whether a sequence number is anywhere near the window. smoltcp can take one that is 2³¹
    /// away to lie both before and after a closed window, and then panics.
    pub fn is_plausible(&self, sequence: TcpSeqNumber) -> bool {
        self.acknowledged
            .is_none_or(|near| sequence.0.wrapping_sub(near.0).unsigned_abs() < 1 << 30)
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.set.get_mut(self.handle)
    }
}

pub struct Stack {
    interface: Interface,
    epoch: Instant,
}

impl Stack {
    pub fn new(outbox: &mut Outbox, now: Instant) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = RandomState::new().hash_one(());
        let mut wire = Wire { input: None, outbox, acknowledged: &mut None };
        let mut interface = Interface::new(config, &mut wire, Timestamp::ZERO);
        interface.set_any_ip(true);
        Self { interface, epoch: now }
    }

    fn timestamp(&self, now: Instant) -> Timestamp {
        Timestamp::ZERO + now.saturating_duration_since(self.epoch).into()
    }

    /// Opens a connection to the guest. This fails only for a port or an address of 0.
    pub fn connect(&mut self, endpoint: &mut Endpoint, flow: Flow) {
        let _ = endpoint.socket().connect(self.interface.context(), flow.guest(), flow.peer);
    }

    /// Processes an IP packet of the guest's. Without an endpoint, it is answered with a reset.
    pub fn input(
        &mut self,
        outbox: &mut Outbox,
        now: Instant,
        endpoint: Option<&mut Endpoint>,
        packet: &[u8],
    ) {
        let mut empty = SocketSet::new(Vec::new());
        let (set, acknowledged) = match endpoint {
            Some(endpoint) => (&mut endpoint.set, &mut endpoint.acknowledged),
            None => (&mut empty, &mut None),
        };
        let mut wire = Wire { input: Some(packet), outbox, acknowledged };
        self.interface.poll_ingress_single(self.timestamp(now), &mut wire, set);
    }

    /// Like [`Self::input`], for a segment that has been stored or changed.
    pub fn input_segment(
        &mut self,
        outbox: &mut Outbox,
        now: Instant,
        endpoint: Option<&mut Endpoint>,
        flow: Flow,
        segment: &TcpRepr<'_>,
    ) {
        let peer = *flow.peer.ip();
        let checksums = ChecksumCapabilities::ignored();
        let mut packet = Ipv4Packet::new_unchecked(vec![0; IPV4_HEADER_LEN + segment.buffer_len()]);
        ip_header(GUEST, peer, IpProtocol::Tcp, segment.buffer_len()).emit(&mut packet, &checksums);
        let mut payload = TcpPacket::new_unchecked(packet.payload_mut());
        segment.emit(&mut payload, &GUEST.into(), &peer.into(), &checksums);
        self.input(outbox, now, endpoint, &packet.into_inner());
    }

    /// Queues the segments that are due, as far as there is room. There must be room for one.
    pub fn output(&mut self, outbox: &mut Outbox, now: Instant, endpoint: &mut Endpoint) {
        // When TIME-WAIT expires, smoltcp discards the data that the host has yet to take.
        let is_waiting = endpoint.socket().state() == State::TimeWait;
        let now = if is_waiting { Timestamp::ZERO } else { self.timestamp(now) };
        let acknowledged = &mut endpoint.acknowledged;
        let mut wire = Wire { input: None, outbox, acknowledged };
        while self.interface.poll_egress(now, &mut wire, &mut endpoint.set) != PollResult::None {}
    }

    /// When [`Self::output`] next has something to do.
    pub fn next_output(&mut self, now: Instant, endpoint: &Endpoint) -> Option<Instant> {
        let delay = self.interface.poll_delay(self.timestamp(now), &endpoint.set)?;
        Some(now + Duration::from(delay))
    }
}

/// The link as smoltcp sees it, with at most one packet from the guest.
struct Wire<'a> {
    input: Option<&'a [u8]>,
    outbox: &'a mut Outbox,
    acknowledged: &'a mut Option<TcpSeqNumber>,
}

struct Received<'a>(&'a [u8]);

struct Slot<'a> {
    outbox: &'a mut Outbox,
    acknowledged: &'a mut Option<TcpSeqNumber>,
}

impl phy::Device for Wire<'_> {
    type RxToken<'a>
        = Received<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Slot<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Timestamp) -> Option<(Received<'_>, Slot<'_>)> {
        Some((
            Received(self.input.take()?),
            Slot { outbox: self.outbox, acknowledged: self.acknowledged },
        ))
    }

    fn transmit(&mut self, _: Timestamp) -> Option<Slot<'_>> {
        self.outbox
            .has_room_for_data()
            .then_some(Slot { outbox: self.outbox, acknowledged: self.acknowledged })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU.into();
        // Packets cross only memory, so no checksum is verified.
        capabilities.checksum.ipv4 = Checksum::Tx;
        capabilities.checksum.tcp = Checksum::None;
        capabilities
    }
}

impl phy::RxToken for Received<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Slot<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        let packet = self.outbox.payload(length);
        let result = write(packet);
        // Rounding to the window's scale can move its right edge back by less than one unit, and
        // smoltcp then drops bytes that it had invited, and ignores the ACKs that follow them. The
        // guest is offered one unit less, so that it stays inside every later window.
        let mut segment = TcpPacket::new_unchecked(&mut packet[IPV4_HEADER_LEN..]);
        segment.set_window_len(segment.window_len().saturating_sub(1));
        if segment.ack() && !segment.rst() {
            *self.acknowledged = Some(segment.ack_number());
        }
        self.outbox.push(EthernetProtocol::Ipv4, length);
        result
    }
}
