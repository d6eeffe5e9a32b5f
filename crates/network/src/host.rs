//! The host's sockets.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, anyhow};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;

use crate::routes::Routes;

pub const SOCKET_FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const BACKLOG: i32 = 1024;
const UNSENT_BYTES: u32 = 32 << 10;
/// The guest's keep-alive probes end at the stack, so the host sends its own after this long.
const KEEP_ALIVE: Duration = Duration::from_secs(120);

/// A transport protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// TCP.
    Tcp,
    /// UDP.
    Udp,
}

impl fmt::Display for Transport {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        })
    }
}

/// The source of all of a network's sockets. Tests supply their own, so that a fault in the filter
/// cannot reach anything.
pub trait Host: Send {
    /// Opens the non-blocking socket of a published port.
    fn listen(&mut self, transport: Transport, address: SocketAddr) -> anyhow::Result<OwnedFd>;

    /// Starts to connect a non-blocking socket. It becomes writable, or fails, when that has ended.
    fn connect(&mut self, transport: Transport, address: SocketAddr) -> io::Result<OwnedFd>;

    /// Whether `address` is another machine's, and not one of the host's own.
    fn is_remote(&mut self, address: Ipv4Addr) -> io::Result<bool>;
}

/// The real host.
pub struct System {
    routes: Option<Routes>,
}

impl System {
    /// Without `needs_routes`, no address counts as remote.
    pub fn open(needs_routes: bool) -> anyhow::Result<Self> {
        let routes = needs_routes.then(Routes::open).transpose().context(
            "cannot open a netlink socket, which tells the host's addresses from public ones; \
             let ebb use AF_NETLINK, or list addresses with --allow",
        )?;
        Ok(Self { routes })
    }
}

impl Host for System {
    fn listen(&mut self, transport: Transport, address: SocketAddr) -> anyhow::Result<OwnedFd> {
        listen(transport, address)
    }

    fn connect(&mut self, transport: Transport, address: SocketAddr) -> io::Result<OwnedFd> {
        let socket = socket(transport, address)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS) => Ok(socket),
            Err(error) => Err(error.into()),
        }
    }

    fn is_remote(&mut self, address: Ipv4Addr) -> io::Result<bool> {
        self.routes.as_ref().map_or(Ok(false), |routes| routes.is_remote(address))
    }
}

fn socket(transport: Transport, address: SocketAddr) -> Result<OwnedFd, Errno> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let kind = if transport == Transport::Tcp { SocketType::STREAM } else { SocketType::DGRAM };
    net::socket_with(family, kind, SOCKET_FLAGS, None)
}

fn listen(transport: Transport, address: SocketAddr) -> anyhow::Result<OwnedFd> {
    let open = || {
        let socket = socket(transport, address)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, true)?;
        }
        // For TCP this only ignores connections in TIME-WAIT. For UDP it would share the port.
        sockopt::set_socket_reuseaddr(&socket, transport == Transport::Tcp)?;
        net::bind(&socket, &address)?;
        if transport == Transport::Tcp {
            net::listen(&socket, BACKLOG)?;
        }
        Ok(socket)
    };
    open().map_err(|error| {
        let remedy = match error {
            Errno::ADDRINUSE => "; choose another port of the host, or stop what is using this one",
            Errno::ACCESS => "; a port below 1024 needs privilege, so choose a higher one",
            Errno::ADDRNOTAVAIL => "; give one of the host's own addresses, or 0.0.0.0 for all",
            _ => "",
        };
        anyhow!("cannot publish {transport} port {address}: {error}{remedy}")
    })
}

/// Sets the options of a connection's socket. None of them can fail on a TCP socket.
///
/// Until [`close_gracefully`], closing the socket resets the connection. So the peer never takes a
/// stream that was cut short for a whole one, even if the VMM is killed.
pub fn prepare_stream(socket: &OwnedFd) {
    let _ = sockopt::set_socket_linger(socket, Some(Duration::ZERO));
    let _ = sockopt::set_tcp_nodelay(socket, true);
    let _ = sockopt::set_tcp_keepidle(socket, KEEP_ALIVE);
    let _ = sockopt::set_socket_keepalive(socket, true);
}

/// Keeps the kernel from queuing megabytes for a peer that does not read. Unlike a small send
/// buffer, this does not limit the data in flight, and so costs no speed.
pub fn limit_unsent_data(socket: &OwnedFd) {
    let _ = SockRef::from(socket).set_tcp_notsent_lowat(UNSENT_BYTES);
}

/// Ends the stream to the peer. The kernel delivers the rest of it even if the VMM exits.
pub fn close_gracefully(socket: &OwnedFd) {
    let _ = sockopt::set_socket_linger(socket, None);
    // This fails only if the connection has, which epoll reports.
    let _ = net::shutdown(socket, net::Shutdown::Write);
}

/// Raises the limit on open files as far as it goes, and returns it.
pub fn raise_file_limit() -> usize {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let limit = getrlimit(Resource::Nofile).current;
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}
