//! Builds the packets that belong to no TCP connection.

use std::net::{Ipv4Addr, SocketAddrV4};

use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    ArpOperation, ArpPacket, ArpRepr, EthernetProtocol, IPV4_HEADER_LEN, Icmpv4DstUnreachable,
    Icmpv4Packet, Icmpv4Repr, IpProtocol, Ipv4Packet, Ipv4Repr, TcpPacket, UDP_HEADER_LEN,
    UdpPacket,
};

use crate::addresses::{Flow, GATEWAY, GUEST, MTU};
use crate::outbox::Outbox;

const UDP_HEADERS: usize = IPV4_HEADER_LEN + UDP_HEADER_LEN;

pub fn ip_header(from: Ipv4Addr, to: Ipv4Addr, protocol: IpProtocol, length: usize) -> Ipv4Repr {
    Ipv4Repr {
        src_addr: from,
        dst_addr: to,
        next_header: protocol,
        payload_len: length,
        hop_limit: 64,
    }
}

/// Queues a packet for the guest, whose payload `fill` writes.
fn push_ip(
    outbox: &mut Outbox,
    from: Ipv4Addr,
    protocol: IpProtocol,
    length: usize,
    fill: impl FnOnce(&mut [u8]),
) {
    let mut packet = Ipv4Packet::new_unchecked(outbox.payload(IPV4_HEADER_LEN + length));
    ip_header(from, GUEST, protocol, length).emit(&mut packet, &ChecksumCapabilities::default());
    fill(packet.payload_mut());
    outbox.push(EthernetProtocol::Ipv4, IPV4_HEADER_LEN + length);
}

fn push_icmp(outbox: &mut Outbox, from: Ipv4Addr, message: &Icmpv4Repr<'_>) {
    push_ip(outbox, from, IpProtocol::Icmp, message.buffer_len(), |bytes| {
        // Some messages have an unused field, which `emit` leaves alone.
        bytes.fill(0);
        message.emit(&mut Icmpv4Packet::new_unchecked(bytes), &ChecksumCapabilities::default());
    });
}

/// Answers an ARP request for an address that `is_own` accepts.
pub fn answer_arp(outbox: &mut Outbox, request: &[u8], is_own: impl FnOnce(Ipv4Addr) -> bool) {
    if let Ok(ArpRepr::EthernetIpv4 {
        operation: ArpOperation::Request,
        source_hardware_addr,
        source_protocol_addr,
        target_protocol_addr,
        ..
    }) = ArpPacket::new_checked(request).and_then(|packet| ArpRepr::parse(&packet))
        && is_own(target_protocol_addr)
    {
        let reply = ArpRepr::EthernetIpv4 {
            operation: ArpOperation::Reply,
            source_hardware_addr: outbox.own_mac,
            source_protocol_addr: target_protocol_addr,
            target_hardware_addr: source_hardware_addr,
            target_protocol_addr: source_protocol_addr,
        };
        outbox.guest_mac = source_hardware_addr;
        reply.emit(&mut ArpPacket::new_unchecked(outbox.payload(reply.buffer_len())));
        outbox.push(EthernetProtocol::Arp, reply.buffer_len());
    }
}

/// Answers an ICMP message to the gateway, if it is an echo request.
pub fn answer_ping(outbox: &mut Outbox, request: &[u8]) {
    let parse = |packet| Icmpv4Repr::parse(&packet, &ChecksumCapabilities::ignored());
    if IPV4_HEADER_LEN + request.len() <= MTU.into()
        && let Ok(Icmpv4Repr::EchoRequest { ident, seq_no, data }) =
            Icmpv4Packet::new_checked(request).and_then(parse)
    {
        push_icmp(outbox, GATEWAY, &Icmpv4Repr::EchoReply { ident, seq_no, data });
    }
}

/// Queues a SYN that has no options, and that no connection waits behind.
pub fn push_syn(outbox: &mut Outbox, flow: Flow) {
    const HEADER_BYTES: u8 = 20;
    push_ip(outbox, *flow.peer.ip(), IpProtocol::Tcp, HEADER_BYTES.into(), |bytes| {
        bytes.fill(0);
        let mut segment = TcpPacket::new_unchecked(bytes);
        segment.set_src_port(flow.peer.port());
        segment.set_dst_port(flow.guest_port);
        segment.set_header_len(HEADER_BYTES);
        segment.set_syn(true);
    });
}

/// Tells the guest that a UDP port is unreachable, which its programs see as `ECONNREFUSED`.
pub fn refuse_datagram(outbox: &mut Outbox, flow: Flow) {
    let mut quoted = [0; UDP_HEADER_LEN];
    write_udp_header(&mut quoted, flow.guest(), flow.peer);
    let message = Icmpv4Repr::DstUnreachable {
        reason: Icmpv4DstUnreachable::PortUnreachable,
        header: ip_header(GUEST, *flow.peer.ip(), IpProtocol::Udp, quoted.len()),
        data: &quoted,
    };
    push_icmp(outbox, *flow.peer.ip(), &message);
}

/// Returns room for the data of the largest datagram that the guest can take.
pub fn datagram_buffer(outbox: &mut Outbox) -> &mut [u8] {
    &mut outbox.payload(MTU.into())[UDP_HEADERS..]
}

/// Queues a datagram whose data is in [`datagram_buffer`]. It is dropped if it did not fit there.
pub fn push_datagram(outbox: &mut Outbox, flow: Flow, length: usize) {
    if UDP_HEADERS + length <= MTU.into() {
        push_ip(outbox, *flow.peer.ip(), IpProtocol::Udp, UDP_HEADER_LEN + length, |datagram| {
            write_udp_header(datagram, flow.peer, flow.guest());
        });
    }
}

fn write_udp_header(datagram: &mut [u8], from: SocketAddrV4, to: SocketAddrV4) {
    let length = datagram.len().try_into().unwrap_or(u16::MAX);
    let mut datagram = UdpPacket::new_unchecked(datagram);
    datagram.set_src_port(from.port());
    datagram.set_dst_port(to.port());
    datagram.set_len(length);
}
