//! A guest that builds its frames by hand, on a clock of its own.

use std::collections::VecDeque;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ebb_network::{Flow, GUEST, MTU, Network, Settings};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

use crate::host::{FakeHost, Requests};

pub const TIMEOUT: Duration = Duration::from_secs(30);

pub fn flow(guest_port: u16, peer: &str) -> Flow {
    Flow { guest_port, peer: peer.parse().unwrap() }
}

/// An IP packet, in its Ethernet frame.
pub fn frame(from: Ipv4Addr, to: Ipv4Addr, protocol: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let mut bytes = vec![2; ETHERNET_HEADER_LEN + IPV4_HEADER_LEN];
    bytes.extend(payload);
    let mut frame = EthernetFrame::new_unchecked(&mut bytes);
    frame.set_ethertype(EthernetProtocol::Ipv4);
    let payload_len = payload.len();
    Ipv4Repr { src_addr: from, dst_addr: to, next_header: protocol, payload_len, hop_limit: 64 }
        .emit(&mut Ipv4Packet::new_unchecked(frame.payload_mut()), &Default::default());
    bytes
}

pub fn datagram(flow: Flow, data: &[u8]) -> Vec<u8> {
    let length = u16::try_from(UDP_HEADER_LEN + data.len()).unwrap();
    let header = [flow.guest_port, flow.peer.port(), length, 0].map(u16::to_be_bytes);
    frame(GUEST, *flow.peer.ip(), IpProtocol::Udp, &[header.as_flattened(), data].concat())
}

/// The guest's end of a TCP connection. The link loses nothing, so it never retransmits.
pub struct Socket {
    pub flow: Flow,
    pub next_to_send: TcpSeqNumber,
    pub next_to_receive: Option<TcpSeqNumber>,
    pub window: u16,
    /// The right edge of the network's window.
    pub may_send_until: TcpSeqNumber,
    scale: u8,
}

impl Socket {
    pub fn new(flow: Flow) -> Self {
        // The sequence numbers wrap during a transfer.
        let start = TcpSeqNumber(-1000);
        Self {
            flow,
            next_to_send: start,
            next_to_receive: None,
            window: u16::MAX,
            may_send_until: start,
            scale: 0,
        }
    }

    pub fn room(&self) -> usize {
        self.may_send_until.max(self.next_to_send) - self.next_to_send
    }

    /// Builds the next segment.
    pub fn segment(&mut self, control: TcpControl, payload: &[u8]) -> Vec<u8> {
        let is_syn = control == TcpControl::Syn;
        let segment = TcpRepr {
            src_port: self.flow.guest_port,
            dst_port: self.flow.peer.port(),
            control,
            seq_number: self.next_to_send,
            ack_number: self.next_to_receive,
            window_len: self.window,
            window_scale: is_syn.then_some(0),
            max_seg_size: is_syn.then_some(MTU - 40),
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload,
        };
        self.next_to_send += segment.segment_len();
        let peer = *self.flow.peer.ip();
        let mut bytes = vec![0; segment.buffer_len()];
        let mut packet = TcpPacket::new_unchecked(&mut bytes);
        segment.emit(&mut packet, &GUEST.into(), &peer.into(), &ChecksumCapabilities::ignored());
        frame(GUEST, peer, IpProtocol::Tcp, packet.as_ref())
    }

    /// Processes a segment that must be in order, and returns its flag and its data.
    pub fn take(&mut self, packet: &Packet) -> (TcpControl, Vec<u8>) {
        assert_eq!(packet.flow(), self.flow);
        let segment = packet.segment();
        if segment.control != TcpControl::Rst {
            assert!(self.next_to_receive.is_none_or(|next| next == segment.seq_number));
            self.next_to_receive = Some(segment.seq_number + segment.segment_len());
        }
        let scale = if segment.control == TcpControl::Syn { 0 } else { self.scale };
        self.scale = segment.window_scale.unwrap_or(self.scale);
        if let Some(acknowledged) = segment.ack_number {
            self.may_send_until = acknowledged + (usize::from(segment.window_len) << scale);
        }
        (segment.control.quash_psh(), segment.payload.to_vec())
    }
}

/// An IP packet that the guest has received.
pub struct Packet(pub Ipv4Packet<Vec<u8>>);

impl Packet {
    pub fn payload(&self) -> &[u8] {
        &self.0.as_ref()[IPV4_HEADER_LEN..]
    }

    /// The flow of a TCP or UDP packet, which have their ports in the same place.
    pub fn flow(&self) -> Flow {
        let ports = UdpPacket::new_unchecked(self.payload());
        let peer = SocketAddrV4::new(self.0.src_addr(), ports.src_port());
        Flow { guest_port: ports.dst_port(), peer }
    }

    pub fn segment(&self) -> TcpRepr<'_> {
        assert_eq!(self.0.next_header(), IpProtocol::Tcp);
        let packet = TcpPacket::new_checked(self.payload()).unwrap();
        TcpRepr::parse(&packet, &self.0.src_addr().into(), &GUEST.into(), &Default::default())
            .unwrap()
    }

    pub fn datagram(&self) -> &[u8] {
        assert_eq!(self.0.next_header(), IpProtocol::Udp);
        let packet = UdpPacket::new_checked(self.payload()).unwrap();
        assert!(packet.verify_checksum(&self.0.src_addr().into(), &GUEST.into()));
        packet.payload()
    }

    pub fn is_port_unreachable(&self) -> bool {
        self.0.next_header() == IpProtocol::Icmp && self.payload().starts_with(&[3, 3])
    }
}

pub struct Guest {
    pub network: Network,
    pub now: Instant,
    pub requests: Arc<Mutex<Requests>>,
    received: VecDeque<Packet>,
}

impl Guest {
    /// `allowed` and `published` are space-separated lists.
    pub fn new(allowed: &str, published: &str, server: Option<SocketAddr>) -> Self {
        let settings = Settings {
            allowed: allowed.split_whitespace().map(|rule| rule.parse().unwrap()).collect(),
            published: published.split_whitespace().map(|port| port.parse().unwrap()).collect(),
            resolvers: vec!["192.0.2.53".parse().unwrap(), "2001:db8::53".parse().unwrap()],
        };
        let requests = Arc::default();
        let host = FakeHost { requests: Arc::clone(&requests), server };
        let network = Network::with_host(&settings, Box::new(host)).unwrap();
        Self { network, now: Instant::now(), requests, received: VecDeque::new() }
    }

    pub fn published_port(&self) -> SocketAddr {
        self.requests.lock().unwrap().ports[0]
    }

    pub fn send(&mut self, frame: &[u8]) {
        assert!(self.network.can_send());
        self.network.send(frame, self.now);
    }

    /// Returns the next packet, unless the network would have to wait for one.
    pub fn try_receive(&mut self) -> Option<Packet> {
        while self.received.is_empty() {
            self.network.poll(self.now);
            while let Some(bytes) = self.network.receive(|mut frame| {
                frame.complete_checksum();
                frame.bytes[ETHERNET_HEADER_LEN..].to_vec()
            }) {
                let packet = Ipv4Packet::new_checked(bytes).unwrap();
                assert!(packet.verify_checksum() && packet.dst_addr() == GUEST);
                self.received.push_back(Packet(packet));
            }
            if self.network.next_poll().is_none_or(|due| due > self.now) {
                break;
            }
        }
        self.received.pop_front()
    }

    /// Whether the network's descriptor becomes readable within `limit`.
    pub fn wakes_within(&self, limit: Duration) -> bool {
        let events = self.network.events();
        let limit = Timespec::try_from(limit).unwrap();
        poll(&mut [PollFd::new(&events, PollFlags::IN)], Some(&limit)).unwrap() == 1
    }

    /// Waits for a packet as the device does, so a lost wake-up fails the test.
    #[track_caller]
    pub fn receive(&mut self) -> Packet {
        loop {
            match self.try_receive() {
                Some(packet) => return packet,
                None => assert!(self.wakes_within(TIMEOUT), "no packet has come"),
            }
        }
    }

    /// Opens a connection, or returns `None` if the SYN is answered with a reset.
    #[track_caller]
    pub fn connect(&mut self, flow: Flow) -> Option<Socket> {
        let mut socket = Socket::new(flow);
        self.send(&socket.segment(TcpControl::Syn, &[]));
        if socket.take(&self.receive()).0 == TcpControl::Rst {
            return None;
        }
        self.send(&socket.segment(TcpControl::None, &[]));
        assert!(self.try_receive().is_none_or(|update| socket.take(&update).1.is_empty()));
        Some(socket)
    }

    /// Reads and acknowledges data up to a FIN or a reset. Returns the data, and which it was.
    #[track_caller]
    pub fn read_to_end(&mut self, socket: &mut Socket) -> (Vec<u8>, TcpControl) {
        let mut all = Vec::new();
        loop {
            let (control, data) = socket.take(&self.receive());
            all.extend(&data);
            if control == TcpControl::Fin || !data.is_empty() {
                self.send(&socket.segment(TcpControl::None, &[]));
            }
            if control != TcpControl::None {
                return (all, control);
            }
        }
    }
}
