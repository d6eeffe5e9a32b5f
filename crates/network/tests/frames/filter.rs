//! What a guest's frames may lead to. The host here only records what it is asked to connect to.

use std::net::Ipv4Addr;

use ebb_network::{GATEWAY, GUEST};
use smoltcp::wire::{IpProtocol, TcpControl};

use crate::guest::{Guest, Socket, datagram, flow, frame};
use crate::host::{NO_ROUTE, OWN_ADDRESS};

/// Returns what the host is asked to connect to, which must be the same for TCP and UDP.
#[track_caller]
fn reached(allowed: &str, destination: &str) -> Option<String> {
    let mut guest = Guest::new(allowed, "", None);
    let flow = flow(5000, destination);
    guest.send(&Socket::new(flow).segment(TcpControl::Syn, &[]));
    guest.send(&datagram(flow, b"data"));
    match &guest.requests.lock().unwrap().connects[..] {
        [] => None,
        [tcp, udp] if tcp == udp => Some(tcp.to_string()),
        other => panic!("{destination} led to {other:?}"),
    }
}

#[test]
fn public_leaves_out_the_hosts_own_private_and_link_local_addresses() {
    let refused = "0.0.0.0 0.1.2.3 10.0.0.1 10.0.2.2 10.0.2.3 10.0.2.15 10.0.2.255 10.255.255.255 \
        100.64.0.0 100.127.255.255 127.0.0.1 127.255.255.254 168.63.129.16 169.254.0.1 \
        169.254.169.254 172.16.0.0 172.31.255.255 192.0.0.192 192.168.0.1 198.19.255.255 224.0.0.1 \
        240.0.0.1 255.255.255.255";
    for address in format!("{refused} {OWN_ADDRESS} {NO_ROUTE}").split_whitespace() {
        assert_eq!(reached("public dns", &format!("{address}:80")), None, "{address}");
    }
    let neighbours = "1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 128.0.0.0 \
        169.253.255.255 169.255.0.0 172.15.255.255 172.32.0.0 192.169.0.0 223.255.255.255";
    for address in neighbours.split_whitespace() {
        let destination = format!("{address}:80");
        assert_eq!(reached("public dns", &destination), Some(destination));
    }
}

#[test]
fn a_list_allows_only_what_is_on_it() {
    for (allowed, destination, expected) in [
        ("", "44.0.0.9:80", None),
        ("", "10.0.2.2:80", None),
        ("192.168.1.0/24:80", "192.168.1.255:80", Some("192.168.1.255:80")),
        ("192.168.1.0/24:80", "192.168.1.7:81", None),
        ("192.168.1.0/24:80", "192.168.2.0:80", None),
        ("192.168.1.0/24:80", "44.0.0.9:80", None),
        ("44.0.0.1", "44.0.0.1:22", Some("44.0.0.1:22")),
        // The gateway is judged as the address that it stands for.
        ("127.0.0.1:80", "10.0.2.2:80", Some("127.0.0.1:80")),
        ("127.0.0.1:80", "10.0.2.2:81", None),
        ("10.0.0.0/8", "10.0.2.2:80", None),
        ("10.0.0.0/8", "10.0.2.77:80", None),
        // Linux would take 0.0.0.0 to mean the host itself.
        ("0.0.0.0/0", "0.0.0.0:80", None),
        ("0.0.0.0/0", "224.0.0.1:80", None),
        ("0.0.0.0/0", "44.0.0.9:0", None),
    ] {
        assert_eq!(reached(allowed, destination).as_deref(), expected, "{allowed} {destination}");
    }
}

#[test]
fn the_resolvers_are_reached_only_on_port_53_and_only_if_dns_is_listed() {
    for (allowed, destination, expected) in [
        ("dns", "10.0.2.3:53", Some("192.0.2.53:53")),
        ("dns", "10.0.2.4:53", Some("[2001:db8::53]:53")),
        ("dns", "10.0.2.5:53", None),
        ("dns", "10.0.2.3:80", None),
        ("dns", "192.0.2.53:53", None),
        ("dns", "44.0.0.9:53", None),
        ("public 0.0.0.0/0", "10.0.2.3:53", None),
    ] {
        assert_eq!(reached(allowed, destination).as_deref(), expected, "{allowed} {destination}");
    }
    assert_eq!(Guest::new("dns", "", None).network.nameservers().len(), 2);
    assert!(Guest::new("public", "", None).network.nameservers().is_empty());
}

#[test]
fn a_published_port_alone_allows_nothing_and_refusals_are_immediate() {
    let mut guest = Guest::new("", "8080:80 8080:80/udp", None);
    for peer in ["10.0.2.2:8080", "10.0.2.3:53", "44.0.0.9:80"] {
        assert!(guest.connect(flow(80, peer)).is_none());
        guest.send(&datagram(flow(80, peer), b"data"));
        assert!(guest.receive().is_port_unreachable());
    }
    assert!(guest.requests.lock().unwrap().connects.is_empty());
}

#[test]
fn ipv6_fragments_and_forged_sources_are_dropped() {
    let mut guest = Guest::new("0.0.0.0/0", "", None);
    let valid = datagram(flow(5000, "44.0.0.9:80"), b"data");
    let changed = |offset: usize, bytes: &[u8]| {
        let mut frame = valid.clone();
        frame[offset..][..bytes.len()].copy_from_slice(bytes);
        frame
    };
    let addresses = [GUEST, Ipv4Addr::LOCALHOST].map(|ip| ip.to_ipv6_mapped().octets());
    let ipv6_header = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 12, 17, 64];
    let mapped = [&valid[..12], &ipv6_header, addresses.as_flattened(), &valid[34..]].concat();
    let first_fragment = changed(20, &[0x20, 0]);
    let later_fragment = changed(20, &[0, 1]);
    let forged = changed(26, &[10, 0, 2, 16]);
    for frame in [mapped, first_fragment, later_fragment, forged] {
        guest.send(&frame);
    }
    assert!(guest.try_receive().is_none() && guest.requests.lock().unwrap().connects.is_empty());
    guest.send(&valid);
    assert_eq!(guest.requests.lock().unwrap().connects.len(), 1);
}

#[test]
fn only_the_gateway_answers_a_ping() {
    let mut guest = Guest::new("public", "", None);
    let request = b"\x08\0\0\0\0\x01\0\x02data";
    guest.send(&frame(GUEST, Ipv4Addr::new(44, 0, 0, 9), IpProtocol::Icmp, request));
    assert!(guest.try_receive().is_none());
    guest.send(&frame(GUEST, GATEWAY, IpProtocol::Icmp, request));
    assert_eq!(guest.receive().payload()[4..], request[4..]);
}
