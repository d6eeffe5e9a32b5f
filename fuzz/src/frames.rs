//! Fuzzes the user-mode network with a guest's frames, and with peers that write, stall and close.
//! Each of the host's sockets is a Unix socket that leads back to this process.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::os::unix::net::{self as unix, UnixDatagram, UnixListener, UnixStream};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arbitrary::Arbitrary;
use ebb_network::{Flow, GUEST, Host, MTU, Network, Settings, Transport};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

/// The only byte that peers send, and the only one in the guest's well-formed segments.
static PEER_DATA: [u8; 1 << 16] = [0x55; _];
static GUEST_DATA: [u8; 65_000] = [0xaa; _];
const OWN_ADDRESS: [u8; 4] = [44, 0, 0, 1];
const RESOLVER: &str = "192.0.2.53";
/// The first is the first client of the published port.
const PEERS: [&str; 6] =
    ["10.0.2.2:1024", "10.0.2.2:80", "10.0.2.3:53", "44.0.0.9:80", "44.0.0.1:80", "10.0.2.2:22"];

/// A sequence number, as its distance from the one that the network expects.
#[derive(Arbitrary, Clone, Copy, Debug)]
enum Distance {
    Exact,
    Near(i8),
    Within(i16, u8),
    Opposite(i8),
    Any(i32),
}

impl Distance {
    fn added_to(self, base: TcpSeqNumber) -> TcpSeqNumber {
        TcpSeqNumber(base.0.wrapping_add(match self {
            Self::Exact => 0,
            Self::Near(bytes) => (bytes % 3).into(),
            Self::Within(bytes, shift) => i32::from(bytes) << (shift % 4),
            Self::Opposite(bytes) => i32::MIN.wrapping_add((bytes % 3).into()),
            Self::Any(bytes) => bytes,
        }))
    }
}

#[derive(Arbitrary, Debug)]
struct Segment {
    control: u8,
    sequence: Distance,
    acknowledgment: Option<Distance>,
    window: u16,
    scale: Option<u8>,
    max_size: Option<u16>,
    has_sack: bool,
    length: Option<u16>,
}

/// The `u8` that a step starts with chooses a flow, or one of the host's sockets.
#[derive(Arbitrary, Debug)]
enum Step {
    Raw(Vec<u8>),
    /// Sends the last frame again, with another byte at this offset.
    Change(u8, u8),
    Arp([u8; 4]),
    /// An IP packet with any destination, protocol and payload.
    Packet([u8; 4], u8, Vec<u8>),
    Datagram(u8, u16),
    Segment(u8, Segment),
    /// A correct handshake, which random segments seldom make.
    Connect(u8, Option<u8>),
    /// This many correct segments that are full of data.
    Stream(u8, u8),
    Client,
    PeerWrites(u8, u16),
    PeerReads(u8),
    PeerShutsDown(u8),
    PeerCloses(u8),
    Restore,
    /// Advances the clock by this many tenths of a second.
    Wait(u8),
    /// Makes the guest stop taking frames, or start again.
    Stall(bool),
}

#[derive(Default)]
struct Outside {
    /// The far ends of the network's sockets. A datagram socket reads and writes like a stream.
    peers: Vec<UnixStream>,
    port: Option<unix::SocketAddr>,
}

struct FakeHost(Arc<Mutex<Outside>>);

impl Host for FakeHost {
    fn listen(&mut self, _: Transport, _: SocketAddr) -> anyhow::Result<OwnedFd> {
        let flags = SocketFlags::NONBLOCK;
        let socket = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // The kernel chooses a free abstract name.
        net::bind(&socket, &SocketAddrUnix::new_unnamed())?;
        net::listen(&socket, 256)?;
        let listener = UnixListener::from(socket);
        self.0.lock().unwrap().port = Some(listener.local_addr()?);
        Ok(listener.into())
    }

    fn connect(&mut self, transport: Transport, address: SocketAddr) -> io::Result<OwnedFd> {
        assert!(is_allowed(address), "the filter has let {address} through");
        let [near, far]: [OwnedFd; 2] = match transport {
            Transport::Tcp => UnixStream::pair().map(|(near, far)| [near.into(), far.into()])?,
            Transport::Udp => UnixDatagram::pair().map(|(near, far)| [near.into(), far.into()])?,
        };
        rustix::io::ioctl_fionbio(&near, true)?;
        rustix::io::ioctl_fionbio(&far, true)?;
        // A peer that does not read then stalls the guest soon.
        sockopt::set_socket_send_buffer_size(&near, 4096)?;
        self.0.lock().unwrap().peers.push(far.into());
        Ok(near)
    }

    fn is_remote(&mut self, address: Ipv4Addr) -> io::Result<bool> {
        Ok(address.octets() != OWN_ADDRESS)
    }
}

/// Judges an address as the settings in [`frames`] should, without the filter's own table.
fn is_allowed(address: SocketAddr) -> bool {
    let SocketAddr::V4(address) = address else { return false };
    let ip = address.ip();
    let is_internal = ip.is_private() || ip.is_loopback() || ip.is_link_local();
    let is_public = !is_internal && matches!(ip.octets()[0], 1..224) && ip.octets() != OWN_ADDRESS;
    is_public && !ip.is_documentation()
        || [format!("{RESOLVER}:53"), "127.0.0.1:80".into()].contains(&address.to_string())
}

/// What the network has last said on a flow.
#[derive(Clone, Copy, Default)]
struct Numbers {
    sent_until: TcpSeqNumber,
    acknowledged: TcpSeqNumber,
}

struct Guest {
    network: Network,
    now: Instant,
    flows: [(Flow, Numbers); PEERS.len()],
    last_frame: Vec<u8>,
    is_stalled: bool,
}

impl Guest {
    fn send(&mut self, frame: Vec<u8>) {
        self.network.send(&frame, self.now);
        self.last_frame = frame;
        self.settle();
    }

    fn send_frame(&mut self, protocol: EthernetProtocol, payload: &[u8]) {
        self.send([&[2; 12][..], &u16::from(protocol).to_be_bytes(), payload].concat());
    }

    fn send_packet(&mut self, dst_addr: Ipv4Addr, next_header: IpProtocol, payload: &[u8]) {
        let payload_len = payload.len();
        let mut packet = Ipv4Packet::new_unchecked([&[0; IPV4_HEADER_LEN], payload].concat());
        Ipv4Repr { src_addr: GUEST, dst_addr, next_header, payload_len, hop_limit: 64 }
            .emit(&mut packet, &ChecksumCapabilities::ignored());
        self.send_frame(EthernetProtocol::Ipv4, packet.as_ref());
    }

    fn flow(&self, index: u8) -> (Flow, Numbers) {
        self.flows[usize::from(index) % PEERS.len()]
    }

    fn send_segment(&mut self, index: u8, segment: &Segment) {
        use TcpControl::{Fin, None, Psh, Rst, Syn};
        let (flow, numbers) = self.flow(index);
        let segment = TcpRepr {
            src_port: flow.guest_port,
            dst_port: flow.peer.port(),
            control: [None, Syn, Fin, Rst, Psh, Fin][usize::from(segment.control % 6)],
            seq_number: segment.sequence.added_to(numbers.acknowledged),
            ack_number: segment.acknowledgment.map(|ack| ack.added_to(numbers.sent_until)),
            window_len: segment.window,
            window_scale: segment.scale,
            max_seg_size: segment.max_size,
            sack_permitted: segment.has_sack,
            sack_ranges: Default::default(),
            timestamp: Default::default(),
            payload: &GUEST_DATA[..usize::from(segment.length.unwrap_or(0)) % GUEST_DATA.len()],
        };
        let peer = *flow.peer.ip();
        let mut bytes = vec![0; segment.buffer_len()];
        let mut packet = TcpPacket::new_unchecked(&mut bytes);
        segment.emit(&mut packet, &GUEST.into(), &peer.into(), &ChecksumCapabilities::ignored());
        self.send_packet(peer, IpProtocol::Tcp, packet.as_ref());
    }

    /// Runs the network until it waits. It must do so soon, since the clock stands still.
    fn settle(&mut self) {
        for _ in 0..1000 {
            self.network.poll(self.now);
            while !self.is_stalled
                && let Some(frame) = self.network.receive(|mut frame| {
                    frame.complete_checksum();
                    frame.bytes.to_vec()
                })
            {
                self.check(&frame);
            }
            if self.network.next_poll().is_none_or(|due| due > self.now) {
                return;
            }
        }
        panic!("the network never waits");
    }

    fn check(&mut self, frame: &[u8]) {
        let frame = EthernetFrame::new_checked(frame).unwrap();
        assert!(frame.payload().len() <= MTU.into());
        if frame.ethertype() == EthernetProtocol::Arp {
            ArpRepr::parse(&ArpPacket::new_checked(frame.payload()).unwrap()).unwrap();
            return;
        }
        let checksums = ChecksumCapabilities::default();
        let packet = Ipv4Packet::new_checked(frame.payload()).unwrap();
        let header = Ipv4Repr::parse(&packet, &checksums).unwrap();
        assert_eq!(header.dst_addr, GUEST);
        let [from, to] = [header.src_addr, GUEST].map(IpAddress::from);
        let data = match header.next_header {
            IpProtocol::Tcp => {
                let packet = TcpPacket::new_checked(packet.payload()).unwrap();
                let segment = TcpRepr::parse(&packet, &from, &to, &checksums).unwrap();
                let peer = SocketAddrV4::new(header.src_addr, segment.src_port);
                if let Some((_, numbers)) = self.flows.iter_mut().find(|(at, _)| at.peer == peer)
                    && segment.control != TcpControl::Rst
                {
                    numbers.sent_until = segment.seq_number + segment.segment_len();
                    numbers.acknowledged = segment.ack_number.unwrap_or_default();
                }
                // A keep-alive has a zero byte, in the place of one that the guest has acknowledged.
                if segment.payload == [0] { &[] } else { segment.payload }
            }
            IpProtocol::Udp => {
                let packet = UdpPacket::new_checked(packet.payload()).unwrap();
                assert!(packet.verify_checksum(&from, &to));
                packet.payload()
            }
            _ => return assert!(Icmpv4Packet::new_unchecked(packet.payload()).verify_checksum()),
        };
        assert!(PEER_DATA.starts_with(data), "the guest got bytes that no peer has sent");
    }
}

/// Runs a script of [`Step`]s. The network may not panic or spin, or connect to an address that is
/// not allowed. Each frame for the guest must be well formed, and hold only the peers' data.
pub fn frames(input: &[u8]) {
    let Some(((), steps)) = crate::script::<(), Step>(input) else { return };
    let settings = Settings {
        allowed: ["public", "dns", "127.0.0.1:80"].map(|rule| rule.parse().unwrap()).into(),
        published: vec!["8080:80".parse().unwrap()],
        resolvers: vec![RESOLVER.parse().unwrap()],
    };
    let outside = Arc::<Mutex<Outside>>::default();
    let flow = |peer: &str| Flow { guest_port: 80, peer: peer.parse().unwrap() };
    let mut guest = Guest {
        network: Network::with_host(&settings, Box::new(FakeHost(Arc::clone(&outside)))).unwrap(),
        now: Instant::now(),
        flows: PEERS.map(|peer| (flow(peer), Numbers::default())),
        last_frame: Vec::new(),
        is_stalled: false,
    };
    for step in steps {
        take_step(&mut guest, &outside, step);
        guest.settle();
    }
    // The network would otherwise wait for them to read as it shuts down.
    outside.lock().unwrap().peers.clear();
}

fn take_step(guest: &mut Guest, outside: &Mutex<Outside>, step: Step) {
    const ACK: Segment = Segment {
        control: 0,
        sequence: Distance::Exact,
        acknowledgment: Some(Distance::Exact),
        window: u16::MAX,
        scale: None,
        max_size: None,
        has_sack: false,
        length: None,
    };
    // A peer's errors are ignored, since the network may have closed its end.
    let with_peer = |index: u8, act: &dyn Fn(&UnixStream) -> io::Result<usize>| {
        let peers = &outside.lock().unwrap().peers;
        let _ = usize::from(index).checked_rem(peers.len()).map(|index| act(&peers[index]));
    };
    match step {
        Step::Raw(frame) => guest.send(frame),
        Step::Change(offset, value) => {
            let mut frame = guest.last_frame.clone();
            frame.get_mut(usize::from(offset % 74)).into_iter().for_each(|byte| *byte = value);
            guest.send(frame);
        }
        Step::Arp(target) => {
            let request = [&[0, 1, 8, 0, 6, 4, 0, 1][..], &[2; 16], &target].concat();
            guest.send_frame(EthernetProtocol::Arp, &request);
        }
        Step::Packet(to, protocol, payload) => {
            let protocol = [1, 6, 17, protocol][usize::from(protocol % 4)];
            guest.send_packet(to.into(), protocol.into(), &payload[..payload.len().min(65_000)]);
        }
        Step::Datagram(index, length) => {
            let (flow, _) = guest.flow(index);
            let length = length % 4096;
            let header = [flow.guest_port, flow.peer.port(), length + 8, 0].map(u16::to_be_bytes);
            let datagram = [header.as_flattened(), &GUEST_DATA[..length.into()]].concat();
            guest.send_packet(*flow.peer.ip(), IpProtocol::Udp, &datagram);
        }
        Step::Segment(index, segment) => guest.send_segment(index, &segment),
        Step::Connect(index, scale) => {
            let is_client = guest.flow(index).0 == guest.flow(0).0;
            let acknowledgment = is_client.then_some(Distance::Exact);
            let syn = Segment { control: 1, acknowledgment, scale, max_size: Some(MTU), ..ACK };
            guest.send_segment(index, &syn);
            guest.send_segment(index, &ACK);
        }
        Step::Stream(index, count) => (0..count % 8)
            .for_each(|_| guest.send_segment(index, &Segment { length: Some(64_000), ..ACK })),
        Step::Client => {
            let outside = &mut *outside.lock().unwrap();
            let client = UnixStream::connect_addr(outside.port.as_ref().unwrap()).unwrap();
            client.set_nonblocking(true).unwrap();
            outside.peers.push(client);
        }
        Step::PeerWrites(index, length) => {
            with_peer(index, &|mut peer| peer.write(&PEER_DATA[..length.into()]));
        }
        Step::PeerReads(index) => with_peer(index, &|mut peer| peer.read(&mut [0; 1 << 16])),
        Step::PeerShutsDown(index) => {
            with_peer(index, &|peer| peer.shutdown(Shutdown::Write).map(|()| 0));
        }
        Step::PeerCloses(index) => {
            let peers = &mut outside.lock().unwrap().peers;
            usize::from(index).checked_rem(peers.len()).map(|index| peers.swap_remove(index));
        }
        Step::Restore => guest.network.reset_lost_connections(guest.network.connections()),
        Step::Wait(tenths) => guest.now += Duration::from_millis(100) * tenths.into(),
        Step::Stall(is_stalled) => guest.is_stalled = is_stalled,
    }
}
