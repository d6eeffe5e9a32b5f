//! The multiplexer between the guest's vsock ports and the host's Unix sockets. It keeps the table
//! of connections, and opens them for either side.
//!
//! A host program connects to the listening socket and writes `CONNECT PORT`. A guest's connection
//! to a port of the host goes to [`Host::connect`].

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_virtio::Buffers;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::connection::{Connection, Phase};
use super::packet::*;
use crate::devices::{Activity, Caller};

/// The most connections at once, in both directions together, and at any stage.
pub const MAX_CONNECTIONS: usize = 512;
/// This many connections at a time get the large buffer, which makes them faster. With the small
/// buffer for the rest, the VMM holds at most 18 MiB of data for host programs that do not read.
const FAST_CONNECTIONS: usize = 8;
const LARGE_BUF_ALLOC: u32 = 256 << 10;
const SMALL_BUF_ALLOC: u32 = 32 << 10;
/// Once this many reset packets are waiting for receive buffers, the device stops taking packets
/// from the guest. Each of those could add another reset.
const MAX_RESETS: usize = 256;
/// The limit on the length of the `CONNECT PORT` line.
const MAX_CONNECT_LINE_BYTES: usize = 32;
/// The ports that host programs' connections appear to come from.
const HOST_PORTS: std::ops::Range<u32> = 1 << 30..1 << 31;
/// Connecting to a host socket whose listen backlog is full fails, and no event says when it has
/// room again. So the connection is retried this often, until [`CONNECT_TIMEOUT`].
const RETRY_PERIOD: Duration = Duration::from_millis(10);
/// How long a Linux guest waits for the response to its request.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Identifies a socket in epoll and in the tables. A token is never reused.
pub type Token = u64;
const LISTENER: Token = 0;

/// The host's side of a vsock device.
pub struct Host {
    /// A non-blocking socket that host programs connect to, unless each of their connections is
    /// handed to the device as a [`Backend::VsockConnection`](crate::devices::Backend).
    pub listener: Option<UnixListener>,
    /// Connects to the host's socket for a port, when the guest asks for that. It must not block.
    pub connect: Box<dyn Fn(u32) -> io::Result<OwnedFd> + Send>,
}

impl Default for Host {
    /// A host side with no listening socket, which refuses all of the guest's connections.
    fn default() -> Self {
        Self { listener: None, connect: Box::new(|_| Err(ErrorKind::ConnectionRefused.into())) }
    }
}

pub struct Muxer {
    host: Host,
    pub epoll: Arc<OwnedFd>,
    /// Host programs that have not sent all of their `CONNECT PORT` line, with the part that they
    /// have.
    handshakes: BTreeMap<Token, (UnixStream, Vec<u8>)>,
    /// The guest's requests for sockets whose backlog is full, and when they were made.
    pending_connects: BTreeMap<Ports, (Header, Instant)>,
    pub connections: BTreeMap<Token, Connection>,
    /// The connections that are open in the guest. A connection that is missing here has been
    /// closed by the guest, and is only writing out its buffered data.
    tokens: BTreeMap<Ports, Token>,
    /// The connections that may have a packet for the guest. They are served round-robin.
    pub ready: VecDeque<Token>,
    /// The reset packets that are waiting to be sent to the guest.
    pub resets: VecDeque<Header>,
    /// Whether the listener may have connections to accept. Its events are edge-triggered.
    is_listener_readable: bool,
    /// When to retry `pending_connects` and the listener.
    pub retry_at: Option<Instant>,
    activity: Arc<Activity>,
    /// The VMM's own latest connection to the init. Its traffic does not count as guest activity.
    vmm_connection: Option<Token>,
    last_token: Token,
    last_port: u32,
}

impl Muxer {
    pub fn new(host: Host, activity: Arc<Activity>) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let events = EventFlags::IN | EventFlags::ET;
        if let Some(listener) = &host.listener {
            epoll::add(&epoll, listener, EventData::new_u64(LISTENER), events)?;
        }
        Ok(Self {
            host,
            epoll,
            handshakes: BTreeMap::new(),
            pending_connects: BTreeMap::new(),
            connections: BTreeMap::new(),
            tokens: BTreeMap::new(),
            ready: VecDeque::new(),
            resets: VecDeque::new(),
            is_listener_readable: false,
            retry_at: None,
            activity,
            vmm_connection: None,
            last_token: LISTENER,
            last_port: HOST_PORTS.end,
        })
    }

    fn is_full(&self) -> bool {
        self.handshakes.len() + self.pending_connects.len() + self.connections.len()
            >= MAX_CONNECTIONS
    }

    /// Whether the device may take another packet from the guest. See [`MAX_RESETS`].
    pub fn can_receive(&self) -> bool {
        self.resets.len() < MAX_RESETS
    }

    /// Handles the pending events of the host's sockets, without blocking.
    pub fn poll(&mut self, now: Instant) {
        let mut events = [MaybeUninit::uninit(); 64];
        let found = epoll::wait(&*self.epoll, &mut events, Some(&Timespec::default()));
        for event in found.map_or(&mut [][..], |(found, _)| found) {
            let token = event.data.u64();
            let flags = event.flags;
            if let Some(connection) = self.connections.get_mut(&token) {
                connection
                    .handle_event(flags.contains(EventFlags::IN), flags.contains(EventFlags::HUP));
                self.update_connection(token);
            } else if token == LISTENER {
                self.is_listener_readable = true;
            } else {
                self.read_connect_line(token);
            }
        }
        if self.retry_at.take_if(|&mut due| due <= now).is_some() {
            for (request, since) in std::mem::take(&mut self.pending_connects).into_values() {
                self.connect_to_host(request, since, now);
            }
        }
        self.accept(now);
    }

    /// Accepts host programs' connections. If some may be left, this schedules a retry.
    fn accept(&mut self, now: Instant) {
        for _ in 0..MAX_CONNECTIONS {
            if !self.is_listener_readable || !self.can_receive() {
                return;
            }
            let Some(listener) = &self.host.listener else { return };
            match listener.accept() {
                Ok((stream, _)) => self.add_host_stream(stream, Caller::Program),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.is_listener_readable = false
                }
                // The process is out of descriptors.
                Err(_) => break,
            }
        }
        self.retry_at.get_or_insert(now + RETRY_PERIOD);
    }

    /// Adds a host program's socket, on which the `CONNECT PORT` line is still to come. If the
    /// table is full, the socket is closed, which tells the program that it was refused.
    pub fn add_host_stream(&mut self, stream: UnixStream, caller: Caller) {
        if !self.is_full()
            && let Ok(token) = self.watch(&stream)
        {
            self.handshakes.insert(token, (stream, Vec::new()));
            if caller == Caller::Vmm {
                self.vmm_connection = Some(token);
            }
            self.record_activity(token);
        }
    }

    /// Records guest activity, because a connection has been opened or has carried data.
    pub fn record_activity(&self, token: Token) {
        if self.vmm_connection != Some(token) {
            self.activity.record();
        }
    }

    /// Makes a socket non-blocking, adds it to epoll, and returns its new token.
    fn watch(&mut self, stream: &UnixStream) -> io::Result<Token> {
        self.last_token += 1;
        stream.set_nonblocking(true)?;
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, stream, EventData::new_u64(self.last_token), events)?;
        Ok(self.last_token)
    }

    /// Reads a host program's `CONNECT PORT` line, and opens the connection once it is complete. An
    /// invalid line closes the socket. The line is read one byte at a time, since the bytes after
    /// it are data for the guest.
    fn read_connect_line(&mut self, token: Token) {
        let Some((mut stream, mut line)) = self.handshakes.remove(&token) else { return };
        let mut byte = [0];
        while byte != *b"\n" {
            match stream.read(&mut byte) {
                Ok(1) if line.len() < MAX_CONNECT_LINE_BYTES => line.extend(byte),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.handshakes.insert(token, (stream, line));
                    return;
                }
                _ => return,
            }
        }
        if let Some(guest) = parse_connect_line(&line) {
            let ports = self.unused_ports(guest);
            self.add(token, stream, ports, Phase::MustSendRequest);
            self.update_connection(token);
        }
    }

    /// Allocates a host port for a connection to the port `guest`.
    fn unused_ports(&mut self, guest: u32) -> Ports {
        loop {
            let next = Some(self.last_port + 1).filter(|port| HOST_PORTS.contains(port));
            self.last_port = next.unwrap_or(HOST_PORTS.start);
            let ports = Ports { host: self.last_port, guest };
            if !self.tokens.contains_key(&ports) && !self.pending_connects.contains_key(&ports) {
                return ports;
            }
        }
    }

    fn add(
        &mut self,
        token: Token,
        stream: UnixStream,
        ports: Ports,
        phase: Phase,
    ) -> &mut Connection {
        let fast =
            self.connections.values().filter(|other| other.buf_alloc == LARGE_BUF_ALLOC).count();
        let buf_alloc = if fast < FAST_CONNECTIONS { LARGE_BUF_ALLOC } else { SMALL_BUF_ALLOC };
        self.tokens.insert(ports, token);
        self.connections.entry(token).or_insert(Connection::new(stream, ports, phase, buf_alloc))
    }

    /// Handles a packet from the guest.
    pub fn receive(&mut self, header: Header, payload: Buffers<'_>, now: Instant) {
        let ports = header.ports();
        let operation = header.operation();
        let is_for_us = header.dst_cid.get() == HOST_CID && header.kind.get() == STREAM;
        if is_for_us
            && let Some(&token) = self.tokens.get(&ports)
            && let Some(connection) = self.connections.get_mut(&token)
        {
            if connection.receive(&header, payload).is_err() {
                connection.shut_down(SHUTDOWN_BOTH);
            }
            if operation == Some(Operation::Reset) {
                self.tokens.remove(&ports);
            }
            if operation == Some(Operation::Data) {
                self.record_activity(token);
            }
            self.update_connection(token);
            return;
        }
        self.pending_connects.remove(&ports);
        match operation {
            Some(Operation::Reset) => {}
            Some(Operation::Request) if is_for_us && !self.is_full() => {
                self.connect_to_host(header, now, now)
            }
            _ => self.resets.push_back(header.reset_reply()),
        }
    }

    /// Connects to the host's socket for a request that the guest made at `since`.
    fn connect_to_host(&mut self, request: Header, since: Instant, now: Instant) {
        let ports = request.ports();
        let stream = (self.host.connect)(ports.host).map(UnixStream::from);
        match stream.and_then(|stream| Ok((self.watch(&stream)?, stream))) {
            Ok((token, stream)) => {
                self.add(token, stream, ports, Phase::MustSendResponse)
                    .update_guest_credit(&request);
                self.update_connection(token);
            }
            Err(error)
                if error.kind() == ErrorKind::WouldBlock && now < since + CONNECT_TIMEOUT =>
            {
                self.pending_connects.insert(ports, (request, since));
                self.retry_at.get_or_insert(now + RETRY_PERIOD);
            }
            Err(_) => self.resets.push_back(request.reset_reply()),
        }
    }

    /// Updates the tables after any change to a connection. A connection that the guest has closed
    /// is answered with a reset, a finished one is removed, and one that has a packet for the guest
    /// is added to `ready`.
    pub fn update_connection(&mut self, token: Token) {
        let Some(connection) = self.connections.get_mut(&token) else { return };
        if connection.is_abandoned() {
            connection.shut_down(SHUTDOWN_BOTH);
        }
        let ports = connection.ports;
        if connection.is_closed_by_guest() && self.tokens.get(&ports) == Some(&token) {
            self.tokens.remove(&ports);
            self.resets.push_back(Header::to_guest(ports, Operation::Reset));
        }
        if connection.is_finished() {
            self.connections.remove(&token);
            self.ready.retain(|&other| other != token);
        } else if connection.next_operation().is_some() && !self.ready.contains(&token) {
            self.ready.push_back(token);
        }
    }

    /// Continues allocating host ports from a random one. A clone's programs may still hold sockets
    /// on the ports that the saved guest used last.
    pub fn randomize_host_port(&mut self) {
        let mut random = [0; 4];
        let _ = rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty());
        self.last_port =
            HOST_PORTS.start + u32::from_ne_bytes(random) % (HOST_PORTS.end - HOST_PORTS.start);
    }

    /// Closes all of the guest's connections, for a device reset. Data that the guest has already
    /// sent is still written to the host's sockets.
    pub fn reset(&mut self) {
        self.connections.values_mut().for_each(|connection| connection.shut_down(SHUTDOWN_BOTH));
        self.connections.retain(|_, connection| !connection.is_finished());
        self.tokens.clear();
        self.pending_connects.clear();
        self.ready.clear();
        self.resets.clear();
    }
}

fn parse_connect_line(line: &[u8]) -> Option<u32> {
    let mut words = str::from_utf8(line).ok()?.split_whitespace();
    words.next().filter(|word| word.eq_ignore_ascii_case("connect"))?;
    words.next()?.parse().ok()
}
