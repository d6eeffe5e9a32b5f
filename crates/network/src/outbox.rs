//! The frames that wait for the guest.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use smoltcp::wire::{
    ETHERNET_HEADER_LEN, EthernetAddress, EthernetFrame, EthernetProtocol, IPV4_HEADER_LEN,
    IpProtocol, Ipv4Packet, checksum,
};

/// The MAC address of everything on the guest's subnet but the guest.
pub const GATEWAY_MAC: EthernetAddress = EthernetAddress([0x02, 0xeb, 0x0a, 0x00, 0x02, 0x02]);
/// The host's sockets are served while fewer than this many frames and bytes are queued. The
/// guest's frames, each of which may need an answer, are taken up to twice as many.
const FRAMES: usize = 128;
const BYTES: usize = 256 << 10;
/// The frames' memory is freed when it has been unused for this long.
const IDLE_TIME: Duration = Duration::from_secs(1);

/// An Ethernet frame for the guest.
pub struct Frame<'a> {
    /// The frame, from its Ethernet header on.
    pub bytes: &'a mut [u8],
    /// The TCP or UDP checksum, if the frame has one that is yet to be completed.
    pub partial_checksum: Option<PartialChecksum>,
}

/// A checksum field that holds only the sum of the pseudo-header, as for checksum offload.
#[derive(Clone, Copy)]
pub struct PartialChecksum {
    /// Where in the frame the checksummed bytes start.
    pub start: u16,
    /// Where the field is, from `start`.
    pub offset: u16,
}

impl Frame<'_> {
    /// Completes the checksum, for a guest that does not take partial ones.
    pub fn complete_checksum(&mut self) {
        let Some(PartialChecksum { start, offset }) = self.partial_checksum.take() else { return };
        let covered = &mut self.bytes[start.into()..];
        // To UDP, 0 means that there is no checksum. All ones is the other form of that sum.
        let sum = Some(!checksum::data(covered)).filter(|&sum| sum != 0).unwrap_or(u16::MAX);
        covered[offset.into()..][..2].copy_from_slice(&sum.to_be_bytes());
    }
}

/// Frames lie one after another in one buffer, which is used from its start again once the guest
/// has taken them all. So a frame costs no allocation.
pub struct Outbox {
    /// The address that the frames come from.
    pub own_mac: EthernetAddress,
    pub guest_mac: EthernetAddress,
    buffer: Vec<u8>,
    frames: VecDeque<(Range<usize>, Option<PartialChecksum>)>,
    /// When the buffer will be freed, unless a frame is queued before then.
    free_at: Option<Instant>,
}

impl Outbox {
    pub fn new(own_mac: EthernetAddress) -> Self {
        Self {
            own_mac,
            guest_mac: EthernetAddress::BROADCAST,
            buffer: Vec::new(),
            frames: VecDeque::new(),
            free_at: None,
        }
    }

    fn end(&self) -> usize {
        self.frames.back().map_or(0, |(range, _)| range.end)
    }

    pub fn has_room_for_data(&self) -> bool {
        self.frames.len() < FRAMES && self.end() < BYTES
    }

    pub fn has_room_for_answers(&self) -> bool {
        self.frames.len() < 2 * FRAMES && self.end() < 2 * BYTES
    }

    /// Returns room for the payload of the next frame. It holds stale bytes, or what was written to
    /// it since a frame was last queued.
    pub fn payload(&mut self, length: usize) -> &mut [u8] {
        let start = self.end() + ETHERNET_HEADER_LEN;
        if self.buffer.len() < start + length {
            self.buffer.resize(start + length, 0);
        }
        &mut self.buffer[start..][..length]
    }

    /// Queues the first `length` bytes of [`Self::payload`]. If that is a TCP or UDP packet, this
    /// gives it a partial checksum.
    pub fn push(&mut self, protocol: EthernetProtocol, length: usize) {
        let range = self.end()..self.end() + ETHERNET_HEADER_LEN + length;
        let mut frame = EthernetFrame::new_unchecked(&mut self.buffer[range.clone()]);
        frame.set_dst_addr(self.guest_mac);
        frame.set_src_addr(self.own_mac);
        frame.set_ethertype(protocol);
        let is_ip = protocol == EthernetProtocol::Ipv4;
        let partial = is_ip.then(|| start_checksum(frame.payload_mut())).flatten();
        self.frames.push_back((range, partial));
        self.free_at = None;
    }

    /// Removes the oldest frame.
    pub fn pop(&mut self) -> Option<Frame<'_>> {
        let (range, partial_checksum) = self.frames.pop_front()?;
        Some(Frame { bytes: &mut self.buffer[range], partial_checksum })
    }

    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// Frees the buffer if it has been idle for long enough. Returns when to call this again.
    pub fn free_if_idle(&mut self, now: Instant) -> Option<Instant> {
        if self.buffer.is_empty() || !self.is_empty() {
            return None;
        }
        if now >= *self.free_at.get_or_insert(now + IDLE_TIME) {
            *self = Self { guest_mac: self.guest_mac, ..Self::new(self.own_mac) };
        }
        self.free_at
    }
}

fn start_checksum(packet: &mut [u8]) -> Option<PartialChecksum> {
    let mut packet = Ipv4Packet::new_unchecked(packet);
    let protocol = packet.next_header();
    let offset = match protocol {
        IpProtocol::Tcp => 16,
        IpProtocol::Udp => 6,
        _ => return None,
    };
    let length = packet.payload_mut().len().try_into().ok()?;
    let sum = checksum::pseudo_header_v4(&packet.src_addr(), &packet.dst_addr(), protocol, length);
    packet.payload_mut()[offset.into()..][..2].copy_from_slice(&sum.to_be_bytes());
    let start = (ETHERNET_HEADER_LEN + IPV4_HEADER_LEN).try_into().ok()?;
    Some(PartialChecksum { start, offset })
}
