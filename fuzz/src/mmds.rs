//! Fuzzes MMDS with a guest's frames and HTTP requests.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use arbitrary::Arbitrary;
use ebb_network::mmds::{
    DEFAULT_ADDRESS, JUDGED_BYTES, MAX_REQUEST_BYTES, Responder, Server, Settings, Store,
};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::*;

const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
/// Data that no reply may have without a token. No request is given one.
const SECRET: &str = "a secret of the guest's";
/// More than the server may queue for a guest that takes no frames.
const MAX_QUEUED_BYTES: usize = 1 << 20;
const LINES: [&str; 12] = [
    "GET /latest/key HTTP/1.1\r\n",
    "GET //latest/ HTTP/1.0\r\n",
    "GET http://mmds/large HTTP/1.1\r\n",
    "PUT /latest/api/token HTTP/1.1\r\n",
    "X-metadata-token-ttl-seconds: 60\r\n",
    "X-metadata-token: AAAAAAAAAAA=\r\n",
    "Accept: application/json\r\n",
    "Content-Length: 5\r\n",
    "Content-Length: 18446744073709551615\r\n",
    "Connection: close\r\n",
    "\r\n",
    "GET /large HTTP/1.1\r\n\r\n",
];

#[derive(Arbitrary, Debug)]
enum Text {
    Line(u8),
    Request(u8, u8),
    Any(Vec<u8>),
}

impl Text {
    fn bytes(&self) -> Vec<u8> {
        let line = |index: u8| LINES[usize::from(index) % LINES.len()];
        match *self {
            Self::Line(index) => line(index).into(),
            Self::Request(first, header) => {
                [line(first % 4), line(4 + header % 6), "\r\n"].concat().into()
            }
            Self::Any(ref bytes) => bytes.clone(),
        }
    }
}

/// The `u8` that a step starts with chooses the guest's port.
#[derive(Arbitrary, Debug)]
enum Step {
    Raw(Vec<u8>),
    /// Sends the last frame again, with another byte at this offset.
    Change(u8, u8),
    /// A handshake from each of this many ports.
    Connect(u8, u8),
    /// Correct segments, each with this text.
    Write(u8, Text, u8),
    /// Any flags and window, with the sequence and acknowledgment numbers off by these amounts.
    Segment(u8, u8, u16, [(i8, u8); 2]),
    /// Advances the clock by this many seconds.
    Wait(u8),
    /// Makes the guest stop taking frames, or start again.
    Stall(bool),
}

struct Guest {
    server: Server,
    settings: Settings,
    now: Instant,
    /// For each port, the next sequence number that the server expects, and its own.
    numbers: [[TcpSeqNumber; 2]; 256],
    last_frame: Vec<u8>,
    is_stalled: bool,
    responses: usize,
}

impl Guest {
    fn send(&mut self, frame: Vec<u8>) {
        if self.server.claims(&frame[..frame.len().min(JUDGED_BYTES)]) {
            self.server.send(&frame, self.now);
        }
        self.last_frame = frame;
        self.receive();
    }

    fn send_segment(
        &mut self,
        port: u8,
        flags: u8,
        window: u16,
        numbers: [TcpSeqNumber; 2],
        data: &[u8],
    ) {
        let [sequence, acknowledgment] = numbers.map(|number| number.0.to_be_bytes());
        let header = [
            &[1, port, 0, 80],
            &sequence[..],
            &acknowledgment,
            &[0x50, flags],
            &window.to_be_bytes(),
            &[0; 4],
        ];
        let segment = [&header.concat(), data].concat();
        let mut packet = [&[0; IPV4_HEADER_LEN], &segment[..]].concat();
        let header = Ipv4Repr {
            src_addr: GUEST,
            dst_addr: DEFAULT_ADDRESS,
            next_header: IpProtocol::Tcp,
            payload_len: segment.len(),
            hop_limit: 64,
        };
        header.emit(&mut Ipv4Packet::new_unchecked(&mut packet), &ChecksumCapabilities::ignored());
        self.send([&[2; 12][..], &[8, 0], &packet].concat());
    }

    fn write(&mut self, port: u8, data: &[u8]) {
        self.send_segment(port, 0x10, u16::MAX, self.numbers[usize::from(port)], data);
    }

    fn receive(&mut self) {
        let mut queued = 0;
        // A server that always had more to say would never sleep.
        for _ in 0..1000 {
            let has_frames = self.server.poll(self.now);
            if self.is_stalled || !has_frames {
                assert!(
                    self.server.next_poll(self.now).is_none_or(|due| due > self.now),
                    "it spins"
                );
                return;
            }
            while let Some(mut frame) = self.server.receive() {
                frame.complete_checksum();
                let bytes = frame.bytes.to_vec();
                queued += bytes.len();
                self.check(&bytes);
            }
            assert!(queued < MAX_QUEUED_BYTES);
        }
        panic!("the server sends without end");
    }

    fn check(&mut self, frame: &[u8]) {
        let frame = EthernetFrame::new_checked(frame).unwrap();
        if frame.ethertype() == EthernetProtocol::Arp {
            return;
        }
        let packet = Ipv4Packet::new_checked(frame.payload()).unwrap();
        let segment = TcpPacket::new_checked(packet.payload()).unwrap();
        assert!(packet.verify_checksum() && packet.src_addr() == DEFAULT_ADDRESS);
        assert!(segment.verify_checksum(&packet.src_addr().into(), &packet.dst_addr().into()));
        let text = String::from_utf8_lossy(segment.payload());
        assert!(!(self.settings.requires_token && text.contains(SECRET)));
        self.responses += text.matches("HTTP/1.1 ").count();
        self.numbers[usize::from(segment.dst_port() & 0xff)] =
            [segment.ack_number(), segment.seq_number() + segment.segment_len()];
    }
}

/// Returns the number of responses that the guest has got.
pub fn mmds(input: &[u8]) -> usize {
    let Some(((requires_token, is_always_text), steps)) = crate::script(input) else { return 0 };
    let settings = Settings { address: DEFAULT_ADDRESS, requires_token, is_always_text };
    let store = Store::default();
    store
        .put(serde_json::json!({ "latest": { "key": SECRET }, "large": SECRET.repeat(2000) }))
        .unwrap();
    let now = Instant::now();

    // The parser also gets the input as it is, since random steps seldom make a long request.
    match Responder::new(settings, store.clone()).answer(input, now) {
        Some(answer) => assert!((1..=input.len()).contains(&answer.consumed)),
        None => assert!(input.len() < MAX_REQUEST_BYTES),
    }

    let mut guest = Guest {
        server: Server::new(settings, store, now),
        settings,
        now,
        numbers: [Default::default(); _],
        last_frame: Vec::new(),
        is_stalled: false,
        responses: 0,
    };
    for step in steps {
        match step {
            Step::Raw(frame) => guest.send(frame),
            Step::Change(offset, byte) => {
                let mut frame = guest.last_frame.clone();
                frame.get_mut(usize::from(offset % 64)).into_iter().for_each(|old| *old = byte);
                guest.send(frame);
            }
            Step::Connect(first, count) => {
                for port in (first % 4..).take(usize::from(count % 40)) {
                    guest.send_segment(port, 0x02, u16::MAX, Default::default(), &[]);
                    guest.write(port, &[]);
                }
            }
            Step::Write(port, text, count) => {
                (0..=count % 8).for_each(|_| guest.write(port % 8, &text.bytes()))
            }
            Step::Segment(port, flags, window, distances) => {
                let mut numbers = guest.numbers[usize::from(port % 8)];
                for (number, (distance, shift)) in numbers.iter_mut().zip(distances) {
                    number.0 = number.0.wrapping_add(i32::from(distance % 3) << (shift % 32));
                }
                guest.send_segment(port % 8, flags, window, numbers, &[]);
            }
            Step::Wait(seconds) => guest.now += Duration::from_secs(seconds.into()),
            Step::Stall(is_stalled) => guest.is_stalled = is_stalled,
        }
        guest.receive();
    }
    guest.responses
}
