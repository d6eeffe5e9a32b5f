//! TCP between a guest and the test's own sockets on loopback.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use ebb_network::{Flow, MAX_FLOWS};
use rustix::net::{self, AddressFamily, SocketType};
use smoltcp::wire::TcpControl::{self, Fin, Rst, Syn};
use smoltcp::wire::TcpSeqNumber;

use crate::guest::{Guest, Socket, TIMEOUT, flow};
use crate::host::reset;

const ACK: TcpControl = TcpControl::None;
const SERVER: &str = "10.0.2.2:80";

fn with_server() -> (Guest, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (Guest::new("127.0.0.1", "8080:80", listener.local_addr().ok()), listener)
}

fn accept(listener: &TcpListener) -> TcpStream {
    let (peer, _) = listener.accept().unwrap();
    peer.set_read_timeout(Some(TIMEOUT)).unwrap();
    peer
}

fn connected() -> (Guest, Socket, TcpStream) {
    let (mut guest, listener) = with_server();
    let socket = guest.connect(flow(5000, SERVER)).unwrap();
    (guest, socket, accept(&listener))
}

fn random_bytes(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(1).fill(&mut bytes);
    bytes
}

fn read_to_end(mut peer: &TcpStream) -> Result<Vec<u8>, ErrorKind> {
    let mut data = Vec::new();
    peer.read_to_end(&mut data).map(|_| data).map_err(|error| error.kind())
}

/// Sends data until the window stays closed, and returns how much that was.
fn send_until_stalled(guest: &mut Guest, socket: &mut Socket, data: &[u8]) -> usize {
    let mut sent = 0;
    while sent < data.len() {
        let length = socket.room().min(data.len() - sent).min(60_000);
        if length == 0 && !guest.wakes_within(Duration::from_millis(300)) {
            break;
        }
        guest.send(&socket.segment(ACK, &data[sent..][..length]));
        sent += length;
        while let Some(packet) = guest.try_receive() {
            socket.take(&packet);
        }
    }
    sent
}

#[test]
fn a_connection_that_the_guest_has_closed_and_forgotten_is_freed_while_its_peer_stays() {
    let (mut guest, mut socket, peer) = connected();
    guest.send(&socket.segment(Fin, b"bye"));
    while guest.try_receive().is_some() {}
    for seconds in [70, 135] {
        guest.now += Duration::from_secs(seconds - 10);
        assert!(guest.try_receive().is_none());
        guest.now += Duration::from_secs(10);
        let probe = guest.try_receive().unwrap();
        assert_eq!(Some(probe.segment().seq_number + 1), socket.next_to_receive);
        assert!(guest.try_receive().is_none());
        guest.send(&socket.segment(ACK, b""));
        assert!(guest.try_receive().is_none());
    }
    guest.send(&socket.segment(Rst, b""));
    assert!(guest.try_receive().is_none() && guest.network.connections().is_empty());
    assert_eq!(read_to_end(&peer).unwrap(), b"bye");
}

#[test]
fn the_guest_half_closes_and_still_receives() {
    let (mut guest, mut socket, mut peer) = connected();
    guest.send(&socket.segment(Fin, b"request"));
    let server = thread::spawn(move || {
        assert_eq!(read_to_end(&peer).unwrap(), b"request");
        peer.write_all(&random_bytes(8 << 20)).unwrap();
    });
    assert!(guest.read_to_end(&mut socket) == (random_bytes(8 << 20), Fin));
    server.join().unwrap();
    assert!(guest.try_receive().is_none() && guest.network.connections().is_empty());
}

#[test]
fn the_peer_half_closes_and_still_receives() {
    let (mut guest, mut socket, peer) = connected();
    peer.shutdown(Shutdown::Write).unwrap();
    assert_eq!(guest.read_to_end(&mut socket), (vec![], Fin));
    guest.send(&socket.segment(Fin, b"late"));
    socket.take(&guest.receive());
    assert_eq!(read_to_end(&peer).unwrap(), b"late");
    assert!(guest.network.connections().is_empty());
}

#[test]
fn a_peers_reset_reaches_the_guest_after_its_data() {
    let (mut guest, mut socket, mut peer) = connected();
    peer.write_all(b"error").unwrap();
    reset(peer);
    assert_eq!(guest.read_to_end(&mut socket), (b"error".to_vec(), Rst));
    assert!(guest.network.connections().is_empty());
}

#[test]
fn the_guests_reset_reaches_the_peer() {
    let (mut guest, mut socket, peer) = connected();
    guest.send(&socket.segment(Rst, &[]));
    assert!(guest.try_receive().is_none());
    assert_eq!(read_to_end(&peer), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_connection_that_the_peer_refuses_is_never_accepted() {
    // The socket holds the port, and does not listen.
    let closed = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
    net::bind(&closed, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let address = net::getsockname(&closed).unwrap().try_into().ok();
    let mut guest = Guest::new("127.0.0.1", "", address);
    assert!(guest.connect(flow(5000, SERVER)).is_none());
    assert!(guest.network.connections().is_empty());
}

#[test]
fn a_stalled_peer_closes_the_window_and_loses_nothing() {
    let (mut guest, mut socket, peer) = connected();
    let data = random_bytes(64 << 20);
    let mut sent = send_until_stalled(&mut guest, &mut socket, &data);
    assert!(sent < data.len() / 2, "{sent} bytes were buffered");
    let reader = thread::spawn(move || read_to_end(&peer));
    while sent < data.len() {
        sent += send_until_stalled(&mut guest, &mut socket, &data[sent..]);
    }
    guest.send(&socket.segment(Fin, &[]));
    assert_eq!(guest.read_to_end(&mut socket), (vec![], Fin));
    assert!(reader.join().unwrap().unwrap() == data);
}

#[test]
fn a_stalled_guest_stalls_the_peer_and_loses_nothing() {
    let (mut guest, mut socket, mut peer) = connected();
    socket.window = 0;
    guest.send(&socket.segment(ACK, &[]));
    peer.set_nonblocking(true).unwrap();
    let data = random_bytes(64 << 20);
    let mut sent = 0;
    while let Ok(count @ 1..) = peer.write(&data[sent..]) {
        sent += count;
        assert!(guest.try_receive().is_none());
    }
    assert!(sent < data.len() / 2, "{sent} bytes were buffered");
    drop(peer);
    socket.window = u16::MAX;
    guest.send(&socket.segment(ACK, &[]));
    assert!(guest.read_to_end(&mut socket) == (data[..sent].to_vec(), Fin));
}

#[test]
fn a_sequence_number_opposite_a_closed_window_is_ignored() {
    let (mut guest, mut socket, _peer) = connected();
    send_until_stalled(&mut guest, &mut socket, &vec![0; 64 << 20]);
    // This fills the one unit of the window that the guest is not offered.
    guest.send(&socket.segment(ACK, &[0; 8]));
    socket.next_to_send = guest.receive().segment().ack_number.unwrap();
    guest.send(&socket.segment(Fin, &[]));
    let opposite = TcpSeqNumber(socket.next_to_send.0.wrapping_add(i32::MAX));
    for payload in [&b""[..], b"data"] {
        socket.next_to_send = opposite;
        guest.send(&socket.segment(ACK, payload));
    }
    assert_eq!(guest.network.connections(), [socket.flow]);
}

#[test]
fn at_the_end_a_whole_stream_is_delivered_and_any_other_is_reset() {
    let (mut guest, mut socket, peer) = connected();
    let data = random_bytes(64 << 20);
    let sent = send_until_stalled(&mut guest, &mut socket, &data);
    guest.send(&socket.segment(Fin, &[]));
    let reader = thread::spawn(move || read_to_end(&peer));
    drop(guest);
    assert!(reader.join().unwrap().unwrap() == data[..sent]);

    let (mut guest, mut socket, peer) = connected();
    guest.send(&socket.segment(ACK, b"half"));
    drop(guest);
    assert_eq!(read_to_end(&peer), Err(ErrorKind::ConnectionReset));
}

#[test]
fn a_client_of_a_published_port_comes_from_the_gateway() {
    let (mut guest, _listener) = with_server();
    let mut client = TcpStream::connect(guest.published_port()).unwrap();
    client.write_all(b"request").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    let syn = guest.receive();
    assert_eq!(syn.flow(), flow(80, "10.0.2.2:1024"));

    // Linux answers with a bare ACK if it has those ports in TIME-WAIT.
    let mut earlier = Socket::new(syn.flow());
    earlier.next_to_receive = Some(syn.segment().seq_number + 77);
    guest.send(&earlier.segment(ACK, &[]));
    assert_eq!(guest.receive().segment().control, Rst);

    let mut socket = Socket::new(syn.flow());
    assert_eq!(socket.take(&guest.receive()).0, Syn);
    guest.send(&socket.segment(Syn, &[]));
    assert_eq!(guest.read_to_end(&mut socket), (b"request".to_vec(), Fin));
    guest.send(&socket.segment(Fin, b"answer"));
    guest.try_receive();
    assert_eq!(read_to_end(&client).unwrap(), b"answer");
}

#[test]
fn a_client_is_reset_if_the_guest_refuses_it_or_never_answers() {
    let (mut guest, _listener) = with_server();
    let client = TcpStream::connect(guest.published_port()).unwrap();
    let syn = guest.receive();
    let mut socket = Socket::new(syn.flow());
    socket.take(&syn);
    guest.send(&socket.segment(Rst, &[]));
    guest.try_receive();
    assert_eq!(read_to_end(&client), Err(ErrorKind::ConnectionReset));

    let client = TcpStream::connect(guest.published_port()).unwrap();
    guest.receive();
    guest.now += Duration::from_secs(60);
    guest.try_receive();
    assert_eq!(read_to_end(&client), Err(ErrorKind::ConnectionReset));
}

#[test]
fn connections_beyond_the_limit_are_refused_until_one_closes() {
    let (mut guest, listener) = with_server();
    let mut open = Vec::new();
    let mut ports = 1..;
    while let Some(socket) = guest.connect(flow(ports.next().unwrap(), SERVER)) {
        open.push((socket, accept(&listener)));
        assert!(open.len() <= MAX_FLOWS);
    }
    assert_eq!(open.len(), MAX_FLOWS);
    assert_eq!(guest.requests.lock().unwrap().connects.len(), MAX_FLOWS);

    // Beyond the first few, a connection whose peer does not read holds little in the kernel.
    let (last, peer) = open.last_mut().unwrap();
    let sent = send_until_stalled(&mut guest, last, &vec![0; 64 << 20]);
    let at_peer = usize::try_from(rustix::io::ioctl_fionread(peer).unwrap()).unwrap();
    assert!(sent - at_peer < 256 << 10, "{sent} bytes were sent, and the peer has {at_peer}");

    guest.send(&last.segment(Rst, &[]));
    guest.try_receive();
    assert!(guest.connect(flow(5000, SERVER)).is_some());
}

#[test]
fn an_idle_connection_needs_no_timer_and_causes_no_wake_up() {
    let (mut guest, mut socket, mut peer) = connected();
    peer.write_all(b"data").unwrap();
    socket.take(&guest.receive());
    guest.send(&socket.segment(ACK, &[]));
    assert!(guest.try_receive().is_none());
    guest.now += Duration::from_secs(1);
    assert!(guest.try_receive().is_none());
    assert_eq!(guest.network.next_poll(), None);
    assert!(!guest.wakes_within(Duration::ZERO));
}

#[test]
fn a_clone_resets_each_saved_connection_at_the_sequence_number_that_its_guest_expects() {
    let saved: Vec<Flow> = (1..=1000).map(|port| flow(port, SERVER)).collect();
    let mut clone = Guest::new("", "", None);
    clone.network.reset_lost_connections(saved.clone());
    assert_eq!(clone.network.connections(), saved, "a clone can be saved in its turn");
    let probes: Vec<_> = std::iter::from_fn(|| clone.try_receive()).collect();
    assert!(probes.iter().rev().map(|probe| probe.flow()).eq(saved));
    for probe in probes {
        assert_eq!(probe.segment().control, Syn);
        let mut socket = Socket::new(probe.flow());
        socket.next_to_receive = Some(TcpSeqNumber(12345));
        clone.send(&socket.segment(ACK, &[]));
        let answer = clone.receive();
        assert_eq!((answer.segment().control, answer.segment().seq_number.0), (Rst, 12345));
    }
}
