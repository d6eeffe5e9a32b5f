//! UDP between a guest and the test's own sockets on loopback.

use std::net::UdpSocket;

use ebb_network::{MAX_FLOWS, MTU};

use crate::guest::{Guest, TIMEOUT, datagram, flow};

fn bind() -> UdpSocket {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket
}

#[test]
fn only_the_peer_can_answer_and_a_datagram_is_never_cut_short() {
    let server = bind();
    let mut guest = Guest::new("dns", "", server.local_addr().ok());
    let query = flow(5000, "10.0.2.3:53");
    guest.send(&datagram(query, b"query"));
    let mut buffer = [0; 16];
    let (length, from) = server.recv_from(&mut buffer).unwrap();
    assert_eq!(&buffer[..length], b"query");

    let largest = vec![7; usize::from(MTU) - 28];
    bind().send_to(b"forged", from).unwrap();
    server.send_to(&[&largest[..], &[7]].concat(), from).unwrap();
    for data in [&largest[..], b""] {
        server.send_to(data, from).unwrap();
        let answer = guest.receive();
        assert!(answer.flow() == query && answer.datagram() == data);
    }
}

#[test]
fn a_published_port_answers_each_client() {
    let mut guest = Guest::new("", "5353:53/udp", None);
    let clients = [bind(), bind()];
    for (index, client) in (0..).zip(&clients) {
        client.send_to(&[index], guest.published_port()).unwrap();
    }
    for request in [guest.receive(), guest.receive()] {
        assert_eq!(request.flow().guest_port, 53);
        guest.send(&datagram(request.flow(), request.datagram()));
    }
    for (index, client) in (0..).zip(&clients) {
        let mut answer = [9];
        client.recv(&mut answer).unwrap();
        assert_eq!(answer, [index]);
    }
}

#[test]
fn at_the_limit_the_least_recently_used_flow_makes_way() {
    let server = bind();
    let mut guest = Guest::new("127.0.0.1", "", server.local_addr().ok());
    let mut sockets_after = |port: usize| {
        guest.now += std::time::Duration::from_millis(1);
        guest.send(&datagram(flow(port.try_into().unwrap(), "10.0.2.2:9"), b""));
        guest.requests.lock().unwrap().connects.len()
    };
    assert_eq!((1..=MAX_FLOWS).map(&mut sockets_after).last(), Some(MAX_FLOWS));
    assert_eq!(sockets_after(1), MAX_FLOWS);
    assert_eq!(sockets_after(MAX_FLOWS + 1), MAX_FLOWS + 1);
    assert_eq!(sockets_after(1), MAX_FLOWS + 1);
    assert_eq!(sockets_after(2), MAX_FLOWS + 2);
}
