//! The lab host's surroundings. The lab host has no link to the outside, so a network namespace of
//! its own plays the other machines.

use std::fs::File;
use std::net::{Shutdown, TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::thread;

use ebb_integration_tests::lab::host;
use rustix::thread::move_into_link_name_space;

/// The host's own public address, and the public and the private address of the other machine.
pub const OWN: &str = "44.0.0.1";
pub const PUBLIC: &str = "44.0.0.9";
pub const PRIVATE: &str = "192.168.7.9";
/// The port on which both machines echo TCP.
pub const ECHO_PORT: u16 = 7;

/// Sets up the other machine, the echo servers and the host's resolver.
pub fn start() {
    host::change(&format!(
        "load veth; ip=/sbin/ip; $ip netns add other
         $ip link add near type veth peer name far netns other
         $ip addr add {OWN}/24 dev near; $ip link set near up; $ip route add {PRIVATE} dev near
         $ip -n other addr add {PUBLIC}/24 dev far; $ip -n other addr add {PRIVATE} dev far
         $ip -n other link set far up
         printf 'nameserver 127.0.0.53\\nsearch test\\n' >/etc/resolv.conf"
    ));
    for listener in [listen(ECHO_PORT), listen_on_other_machine(ECHO_PORT)] {
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                thread::spawn(move || {
                    std::io::copy(&mut &client, &mut &client)?;
                    client.shutdown(Shutdown::Write)
                });
            }
        });
    }
    let resolver = UdpSocket::bind("127.0.0.53:53").unwrap();
    thread::spawn(move || answer_queries(&resolver));
}

/// Listens with a backlog that holds all of a guest's connections.
pub fn listen(port: u16) -> TcpListener {
    let listener = TcpListener::bind(("0.0.0.0", port)).unwrap();
    rustix::net::listen(&listener, 2048).unwrap();
    listener
}

pub fn listen_on_other_machine(port: u16) -> TcpListener {
    let in_namespace = move || {
        move_into_link_name_space(File::open("/run/netns/other").unwrap().as_fd(), None).unwrap();
        listen(port)
    };
    thread::spawn(in_namespace).join().unwrap()
}

/// Answers each query with one A record, which is private if the name starts with `private`.
fn answer_queries(socket: &UdpSocket) {
    let mut query = [0; 512];
    while let Ok((length, client)) = socket.recv_from(&mut query) {
        let question = &query[12..length];
        let address = if question.starts_with(b"\x07private") { PRIVATE } else { PUBLIC };
        let answer = [
            &query[..2],
            // The header has the flags of a response, one question and one answer.
            &[0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0],
            question,
            // The record has the question's name, the type, the class, the TTL and the length.
            &[0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 0, 0, 4],
            &address.parse::<std::net::Ipv4Addr>().unwrap().octets(),
        ];
        socket.send_to(&answer.concat(), client).unwrap();
    }
}
