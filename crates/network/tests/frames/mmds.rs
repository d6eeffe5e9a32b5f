//! MMDS at its default address. No frame here goes anywhere but to the server.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use ebb_network::mmds::{DEFAULT_ADDRESS, JUDGED_BYTES, MAX_CONNECTIONS, Server, Settings, Store};
use serde_json::json;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

const ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 168, 0, 2);
const MAC: EthernetAddress = EthernetAddress([2, 0, 0, 0, 0, 1]);
const V1: Settings =
    Settings { address: DEFAULT_ADDRESS, requires_token: false, is_always_text: false };
const V2: Settings = Settings { requires_token: true, ..V1 };

struct Guest {
    server: Server,
    now: Instant,
    port: u16,
    /// The next sequence number in each direction.
    numbers: (TcpSeqNumber, Option<TcpSeqNumber>),
    /// The last control flag that the server has sent.
    control: TcpControl,
}

fn ethernet(protocol: EthernetProtocol, payload: &[u8]) -> Vec<u8> {
    [&[0xff; 6], &MAC.0[..], &u16::from(protocol).to_be_bytes(), payload].concat()
}

fn ip(destination: Ipv4Addr, protocol: IpProtocol, payload: &[u8]) -> Vec<u8> {
    let header = Ipv4Repr {
        src_addr: ADDRESS,
        dst_addr: destination,
        next_header: protocol,
        payload_len: payload.len(),
        hop_limit: 64,
    };
    let mut packet = [&[0; IPV4_HEADER_LEN], payload].concat();
    header.emit(&mut Ipv4Packet::new_unchecked(&mut packet), &ChecksumCapabilities::default());
    ethernet(EthernetProtocol::Ipv4, &packet)
}

fn arp(wanted: Ipv4Addr) -> Vec<u8> {
    let request =
        [&[0, 1, 8, 0, 6, 4, 0, 1], &MAC.0[..], &ADDRESS.octets(), &[0; 6], &wanted.octets()];
    ethernet(EthernetProtocol::Arp, &request.concat())
}

impl Guest {
    fn new(settings: Settings) -> Self {
        let store = Store::default();
        let data =
            json!({ "id": "i-1", "keys": { "a/b": "c" }, "count": 3, "large": "x".repeat(40_000) });
        store.put(json!({ "latest": data })).unwrap();
        let now = Instant::now();
        let server = Server::new(settings, store, now);
        Self { server, now, port: 1000, numbers: Default::default(), control: TcpControl::None }
    }

    fn send(&mut self, control: TcpControl, payload: &[u8]) {
        let mut bytes = [&[0; 20], payload].concat();
        let mut segment = TcpPacket::new_unchecked(&mut bytes);
        segment.set_src_port(self.port);
        segment.set_dst_port(80);
        segment.set_header_len(20);
        segment.set_window_len(u16::MAX);
        segment.set_seq_number(self.numbers.0);
        segment.set_ack_number(self.numbers.1.unwrap_or_default());
        segment.set_ack(self.numbers.1.is_some());
        segment.set_syn(control == TcpControl::Syn);
        segment.set_fin(control == TcpControl::Fin);
        self.numbers.0 += payload.len() + control.len();
        let frame = ip(DEFAULT_ADDRESS, IpProtocol::Tcp, &bytes);
        assert!(self.server.claims(&frame[..frame.len().min(JUDGED_BYTES)]));
        self.server.send(&frame, self.now);
    }

    /// Takes and acknowledges all that the server sends, and returns its data.
    fn receive(&mut self) -> String {
        let mut data = Vec::new();
        while self.server.poll(self.now) {
            while let Some(mut frame) = self.server.receive() {
                frame.complete_checksum();
                let packet = Ipv4Packet::new_checked(&frame.bytes[ETHERNET_HEADER_LEN..]).unwrap();
                let segment = TcpPacket::new_checked(packet.payload()).unwrap();
                let addresses = [DEFAULT_ADDRESS, ADDRESS].map(IpAddress::from);
                let segment = TcpRepr::parse(
                    &segment,
                    &addresses[0],
                    &addresses[1],
                    &ChecksumCapabilities::default(),
                );
                let segment = segment.unwrap();
                data.extend(segment.payload);
                self.numbers.1 = Some(segment.seq_number + segment.segment_len());
                if !matches!(segment.control, TcpControl::None | TcpControl::Psh) {
                    self.control = segment.control;
                }
            }
            if self.control != TcpControl::Rst {
                self.send(TcpControl::None, &[]);
            }
        }
        String::from_utf8(data).unwrap()
    }

    /// Opens a connection from a new port, and returns whether the server has accepted it.
    fn connect(&mut self) -> bool {
        self.port += 1;
        self.numbers = Default::default();
        self.send(TcpControl::Syn, &[]);
        self.receive();
        self.control == TcpControl::Syn
    }

    /// Sends `request`, which is a method, a path and any headers, and returns the status and the body.
    fn ask(&mut self, request: &str) -> (u16, String) {
        let (line, headers) = request.split_once('\n').unwrap_or((request, "Host: mmds"));
        assert!(self.connect());
        self.send(TcpControl::Fin, format!("{line} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes());
        let response = self.receive();
        assert_eq!(self.control, TcpControl::Fin);
        let (head, body) = response.split_once("\r\n\r\n").unwrap();
        assert!(head.contains(&format!("Content-Length: {}", body.len())), "{head}");
        (head[9..12].parse().unwrap(), body.into())
    }
}

#[test]
fn every_frame_for_the_address_is_claimed_and_no_other() {
    let Guest { mut server, now, .. } = Guest::new(V1);
    let claims = |frame: &[u8]| server.claims(&frame[..frame.len().min(JUDGED_BYTES)]);
    let tagged =
        |frame: &[u8], tags| [&frame[..12], &[0x81, 0, 0, 0].repeat(tags), &frame[12..]].concat();
    for (address, expected) in [(DEFAULT_ADDRESS, true), (Ipv4Addr::new(169, 254, 169, 253), false)]
    {
        for frame in [
            arp(address),
            ip(address, IpProtocol::Udp, &[0; 100]),
            ip(address, IpProtocol::Tcp, &[]),
        ] {
            assert_eq!([0, 1, 2].map(|tags| claims(&tagged(&frame, tags))), [expected; 3]);
            assert!(claims(&tagged(&frame, 20)));
        }
    }
    assert!(!claims(&ethernet(EthernetProtocol::Ipv6, &[169; 100])) && !claims(&[]));

    server.send(&arp(DEFAULT_ADDRESS), now);
    let reply = server.receive().unwrap().bytes;
    assert_eq!(
        (&reply[..6], &reply[20..32]),
        (&MAC.0[..], &[0, 2, 6, 1, 0x23, 0x45, 0x67, 1, 169, 254, 169, 254][..])
    );
}

#[test]
fn data_is_served_as_text_or_as_json() {
    let mut guest = Guest::new(V1);
    for (request, status, body) in [
        ("GET /", 200, "latest/"),
        ("GET //latest///", 200, "count\nid\nkeys/\nlarge"),
        ("GET http://169.254.169.254/latest/id", 200, "i-1"),
        ("GET /latest/keys/a~1b\nX-metadata-token: nonsense", 200, "c"),
        ("GET /latest/keys\naccept: application/json", 200, r#"{"a/b":"c"}"#),
        ("GET /latest/count\nAccept: application/json", 200, "3"),
        ("GET /latest/large", 200, &"x".repeat(40_000)),
        ("GET /latest/count", 501, "only a string or an object can be read as text"),
        ("GET /absent", 404, "MMDS has nothing at /absent"),
        ("PUT /latest/id", 404, "MMDS has nothing at /latest/id"),
        ("PATCH /latest", 405, "MMDS takes only GET and PUT"),
        ("GET latest", 400, "the path must start with /"),
        (&format!("GET /{}", "a".repeat(2500)), 413, "the request is over the limit of 2500 bytes"),
    ] {
        assert_eq!(guest.ask(request), (status, body.into()), "{request}");
    }
    let mut guest = Guest::new(Settings { is_always_text: true, ..V1 });
    assert_eq!(guest.ask("GET /latest/id\nAccept: application/json"), (200, "i-1".into()));
}

#[test]
fn version_2_needs_a_token_of_this_guests_that_has_not_expired() {
    let mut guest = Guest::new(V2);
    let put = |headers| format!("PUT /latest/api/token\n{headers}");
    for refused in [
        "Host: mmds",
        "X-metadata-token-ttl-seconds: 0",
        "X-metadata-token-ttl-seconds: 21601",
        "X-metadata-token-ttl-seconds: 5\r\nX-Forwarded-For: me",
    ] {
        assert_eq!(guest.ask(&put(refused)).0, 400, "{refused}");
    }
    let (_, token) = guest.ask(&put("x-aws-ec2-metadata-token-ttl-seconds: 60"));
    let (_, other) = Guest::new(V2).ask(&put("X-metadata-token-ttl-seconds: 21600"));
    let get = |token: &str| format!("GET /latest/id\nX-metadata-token: {token}");
    for request in [
        "GET /latest/id".into(),
        get(""),
        get(&other),
        get(&token[..12]),
        get(&(other[..8].to_owned() + &token[8..]).replace("AAAAAA", "AAAAAB")),
    ] {
        assert_eq!(guest.ask(&request).0, 401, "{request}");
    }
    guest.now += Duration::from_secs(59);
    assert_eq!(guest.ask(&get(&token)), (200, "i-1".into()));
    guest.now += Duration::from_secs(1);
    assert_eq!(guest.ask(&get(&token)).0, 401);
}

#[test]
fn requests_may_come_in_pieces_or_several_at_once() {
    let mut guest = Guest::new(V1);
    assert!(guest.connect());
    let request = "GET /latest/id HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}";
    let mut responses = String::new();
    for piece in request
        .as_bytes()
        .chunks(1)
        .chain([request.repeat(100).as_bytes(), b"GET /latest/id HTTP/1.0\r\n\r\n"])
    {
        assert_eq!(guest.control, TcpControl::Syn);
        guest.send(TcpControl::None, piece);
        responses += &guest.receive();
    }
    assert_eq!((responses.matches("\r\n\r\ni-1").count(), guest.control), (102, TcpControl::Fin));
}

#[test]
fn connections_are_limited_and_silent_ones_go() {
    let mut guest = Guest::new(V1);
    assert!((0..MAX_CONNECTIONS).all(|_| guest.connect()) && !guest.connect());
    guest.now += Duration::from_secs(10);
    assert!(guest.connect());
    for _ in 0..10 {
        guest.now = guest.server.next_poll(guest.now).unwrap_or(guest.now);
        guest.receive();
    }
    assert_eq!(guest.server.next_poll(guest.now), None);
}

#[test]
fn a_syn_that_arrives_again_does_not_end_its_connection() {
    let mut guest = Guest::new(V1);
    assert!(guest.connect());
    let numbers = std::mem::take(&mut guest.numbers);
    guest.send(TcpControl::Syn, &[]);
    guest.numbers = numbers;
    guest.send(TcpControl::Fin, b"GET /latest/id HTTP/1.1\r\n\r\n");
    assert!(guest.receive().ends_with("i-1"));
}
