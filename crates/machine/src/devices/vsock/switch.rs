//! The table of connections, and how each side opens one.
//!
//! A host program connects to the listening socket and writes `CONNECT PORT`. A guest's connection to a port
//! of the host goes to [`Host::connect`].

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
/// This many connections at a time get the large window, which makes them faster. With the small one for the
/// rest, the VMM holds at most 18 MiB for host programs that do not read.
const FAST_CONNECTIONS: usize = 8;
const LARGE_WINDOW: u32 = 256 << 10;
const SMALL_WINDOW: u32 = 32 << 10;
/// With this many resets waiting for the guest's buffers, its packets wait too.
const MAX_RESETS: usize = 256;
const MAX_GREETING_BYTES: usize = 32;
/// The ports that host programs' connections appear to come from.
const HOST_PORTS: std::ops::Range<u32> = 1 << 30..1 << 31;
/// A socket whose backlog is full gives no event when it has room again. It is retried this often, for as long as
/// Linux waits for an answer.
const RETRY_PERIOD: Duration = Duration::from_millis(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Identifies a socket in epoll and in the tables. None is used twice.
pub type Token = u64;
const LISTENER: Token = 0;

/// The host's side of a vsock device.
pub struct Host {
    /// A non-blocking socket that host programs connect to, unless each of their connections is
    /// handed to the device as a [`Backend::VsockConnection`](crate::devices::Backend).
    pub listener: Option<UnixListener>,
    /// Connects to the socket for a port, without blocking.
    pub connect: Box<dyn Fn(u32) -> io::Result<OwnedFd> + Send>,
}

impl Default for Host {
    /// No socket, and nothing that the guest can connect to.
    fn default() -> Self {
        Self { listener: None, connect: Box::new(|_| Err(ErrorKind::ConnectionRefused.into())) }
    }
}

pub struct Switch {
    host: Host,
    pub epoll: Arc<OwnedFd>,
    /// Host programs that have not finished their first line.
    greetings: BTreeMap<Token, (UnixStream, Vec<u8>)>,
    /// The guest's requests for sockets whose backlog is full, and when they were made.
    waiting: BTreeMap<Ports, (Header, Instant)>,
    pub connections: BTreeMap<Token, Connection>,
    /// The connections that the guest knows of. The others are only writing out what it had sent.
    tokens: BTreeMap<Ports, Token>,
    /// The connections that may have a packet for the guest, which take turns.
    pub ready: VecDeque<Token>,
    pub resets: VecDeque<Header>,
    has_callers: bool,
    /// When to try `waiting` and the listener again.
    pub retry: Option<Instant>,
    activity: Arc<Activity>,
    /// The connection that the VMM has last made for itself, whose traffic is no sign of work.
    own: Option<Token>,
    last_token: Token,
    last_port: u32,
}

impl Switch {
    pub fn new(host: Host, activity: Arc<Activity>) -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        let events = EventFlags::IN | EventFlags::ET;
        if let Some(listener) = &host.listener {
            epoll::add(&epoll, listener, EventData::new_u64(LISTENER), events)?;
        }
        Ok(Self {
            host,
            epoll,
            greetings: BTreeMap::new(),
            waiting: BTreeMap::new(),
            connections: BTreeMap::new(),
            tokens: BTreeMap::new(),
            ready: VecDeque::new(),
            resets: VecDeque::new(),
            has_callers: false,
            retry: None,
            activity,
            own: None,
            last_token: LISTENER,
            last_port: HOST_PORTS.end,
        })
    }

    fn is_full(&self) -> bool {
        self.greetings.len() + self.waiting.len() + self.connections.len() >= MAX_CONNECTIONS
    }

    pub fn takes_packets(&self) -> bool {
        self.resets.len() < MAX_RESETS
    }

    /// Handles what has happened on the host's sockets.
    pub fn poll(&mut self, now: Instant) {
        let mut events = [MaybeUninit::uninit(); 64];
        let found = epoll::wait(&*self.epoll, &mut events, Some(&Timespec::default()));
        for event in found.map_or(&mut [][..], |(found, _)| found) {
            let token = event.data.u64();
            let flags = event.flags;
            if let Some(connection) = self.connections.get_mut(&token) {
                connection.poll(flags.contains(EventFlags::IN), flags.contains(EventFlags::HUP));
                self.settle(token);
            } else if token == LISTENER {
                self.has_callers = true;
            } else {
                self.read_greeting(token);
            }
        }
        if self.retry.take_if(|&mut due| due <= now).is_some() {
            for (request, since) in std::mem::take(&mut self.waiting).into_values() {
                self.call_host(request, since, now);
            }
        }
        self.accept(now);
    }

    fn accept(&mut self, now: Instant) {
        for _ in 0..MAX_CONNECTIONS {
            let is_wanted = self.has_callers && self.takes_packets();
            let Some(listener) = self.host.listener.as_ref().filter(|_| is_wanted) else { return };
            match listener.accept() {
                Ok((stream, _)) => self.adopt(stream, Caller::Program),
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.has_callers = false,
                // The process is out of descriptors.
                Err(_) => break,
            }
        }
        self.retry.get_or_insert(now + RETRY_PERIOD);
    }

    /// Takes a host program's socket, on which it has yet to say which port it wants. If there is no room, closing the
    /// socket tells it so.
    pub fn adopt(&mut self, stream: UnixStream, caller: Caller) {
        if !self.is_full()
            && let Ok(token) = self.watch(&stream)
        {
            self.greetings.insert(token, (stream, Vec::new()));
            if caller == Caller::Vmm {
                self.own = Some(token);
            }
            self.note_traffic(token);
        }
    }

    /// Records that a connection has been opened or has carried data.
    pub fn note_traffic(&self, token: Token) {
        if self.own != Some(token) {
            self.activity.note();
        }
    }

    fn watch(&mut self, stream: &UnixStream) -> io::Result<Token> {
        self.last_token += 1;
        stream.set_nonblocking(true)?;
        let events = EventFlags::IN | EventFlags::OUT | EventFlags::ET;
        epoll::add(&self.epoll, stream, EventData::new_u64(self.last_token), events)?;
        Ok(self.last_token)
    }

    /// Reads a byte at a time, since what follows the line is for the guest. A bad line closes the socket.
    fn read_greeting(&mut self, token: Token) {
        let Some((mut stream, mut line)) = self.greetings.remove(&token) else { return };
        let mut byte = [0];
        while byte != *b"\n" {
            match stream.read(&mut byte) {
                Ok(1) if line.len() < MAX_GREETING_BYTES => line.extend(byte),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.greetings.insert(token, (stream, line));
                    return;
                }
                _ => return,
            }
        }
        if let Some(guest) = parse_greeting(&line) {
            let ports = self.unused_ports(guest);
            self.add(token, stream, ports, Phase::OwesRequest);
            self.settle(token);
        }
    }

    fn unused_ports(&mut self, guest: u32) -> Ports {
        loop {
            let next = Some(self.last_port + 1).filter(|port| HOST_PORTS.contains(port));
            self.last_port = next.unwrap_or(HOST_PORTS.start);
            let ports = Ports { host: self.last_port, guest };
            if !self.tokens.contains_key(&ports) && !self.waiting.contains_key(&ports) {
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
        let fast = self.connections.values().filter(|other| other.window == LARGE_WINDOW).count();
        let window = if fast < FAST_CONNECTIONS { LARGE_WINDOW } else { SMALL_WINDOW };
        self.tokens.insert(ports, token);
        self.connections.entry(token).or_insert(Connection::new(stream, ports, phase, window))
    }

    /// Handles a packet from the guest.
    pub fn receive(&mut self, header: Header, payload: Buffers<'_>, now: Instant) {
        let ports = header.ports();
        let operation = header.operation();
        let is_for_us = header.dst_cid.get() == HOST_CID && header.kind.get() == STREAM;
        if let Some(&token) = self.tokens.get(&ports).filter(|_| is_for_us)
            && let Some(connection) = self.connections.get_mut(&token)
        {
            if connection.receive(&header, payload).is_err() {
                connection.shut_down(SHUTDOWN_BOTH);
            }
            if operation == Some(Operation::Reset) {
                self.tokens.remove(&ports);
            }
            if operation == Some(Operation::Data) {
                self.note_traffic(token);
            }
            return self.settle(token);
        }
        self.waiting.remove(&ports);
        match operation {
            Some(Operation::Reset) => {}
            Some(Operation::Request) if is_for_us && !self.is_full() => {
                self.call_host(header, now, now)
            }
            _ => self.resets.push_back(header.refusal()),
        }
    }

    fn call_host(&mut self, request: Header, since: Instant, now: Instant) {
        let ports = request.ports();
        let stream = (self.host.connect)(ports.host).map(UnixStream::from);
        match stream.and_then(|stream| Ok((self.watch(&stream)?, stream))) {
            Ok((token, stream)) => {
                self.add(token, stream, ports, Phase::OwesResponse).take_credit(&request);
                self.settle(token);
            }
            Err(error)
                if error.kind() == ErrorKind::WouldBlock && now < since + CONNECT_TIMEOUT =>
            {
                self.waiting.insert(ports, (request, since));
                self.retry.get_or_insert(now + RETRY_PERIOD);
            }
            Err(_) => self.resets.push_back(request.refusal()),
        }
    }

    /// Brings the tables up to date after anything has happened to a connection.
    pub fn settle(&mut self, token: Token) {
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

    /// Moves on to other ports. A clone's programs may still hold sockets on those that its parent used last.
    pub fn skip_ports(&mut self) {
        let mut random = [0; 4];
        let _ = rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty());
        self.last_port =
            HOST_PORTS.start + u32::from_ne_bytes(random) % (HOST_PORTS.end - HOST_PORTS.start);
    }

    /// Ends every connection that the guest has. What it has sent is still written out.
    pub fn reset(&mut self) {
        self.connections.values_mut().for_each(|connection| connection.shut_down(SHUTDOWN_BOTH));
        self.connections.retain(|_, connection| !connection.is_finished());
        (self.tokens, self.waiting, self.ready, self.resets) = Default::default();
    }
}

fn parse_greeting(line: &[u8]) -> Option<u32> {
    let mut words = str::from_utf8(line).ok()?.split_whitespace();
    words.next().filter(|word| word.eq_ignore_ascii_case("connect"))?;
    words.next()?.parse().ok()
}
