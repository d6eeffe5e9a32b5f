//! A host that connects to nothing but the test's own sockets.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use ebb_network::{Host, Transport};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// A public address that the host has for itself.
pub const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(44, 0, 0, 1);
/// A public address for which the host's route lookup fails.
pub const NO_ROUTE: Ipv4Addr = Ipv4Addr::new(44, 0, 0, 2);

/// What the network has asked of the host.
#[derive(Default)]
pub struct Requests {
    pub connects: Vec<SocketAddr>,
    /// Where each published port really listens.
    pub ports: Vec<SocketAddr>,
}

pub struct FakeHost {
    pub requests: Arc<Mutex<Requests>>,
    /// The test's server on loopback, to which every connection leads. Without one, all fail.
    pub server: Option<SocketAddr>,
}

impl Host for FakeHost {
    fn listen(&mut self, transport: Transport, _: SocketAddr) -> anyhow::Result<OwnedFd> {
        let socket: OwnedFd = match transport {
            Transport::Tcp => TcpListener::bind("127.0.0.1:0")?.into(),
            Transport::Udp => UdpSocket::bind("127.0.0.1:0")?.into(),
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        self.requests.lock().unwrap().ports.push(net::getsockname(&socket)?.try_into()?);
        Ok(socket)
    }

    fn connect(&mut self, transport: Transport, address: SocketAddr) -> io::Result<OwnedFd> {
        self.requests.lock().unwrap().connects.push(address);
        let server = self.server.ok_or(io::ErrorKind::NetworkUnreachable)?;
        let kind = if transport == Transport::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
        let socket = net::socket_with(AddressFamily::INET, kind, SocketFlags::NONBLOCK, None)?;
        match net::connect(&socket, &server) {
            Ok(()) | Err(rustix::io::Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error.into()),
        }
    }

    fn is_remote(&mut self, address: Ipv4Addr) -> io::Result<bool> {
        if address == NO_ROUTE {
            return Err(io::ErrorKind::NetworkUnreachable.into());
        }
        Ok(address != OWN_ADDRESS)
    }
}

/// Closes a connection with a reset.
pub fn reset(stream: TcpStream) {
    net::sockopt::set_socket_linger(&stream, Some(std::time::Duration::ZERO)).unwrap();
}
