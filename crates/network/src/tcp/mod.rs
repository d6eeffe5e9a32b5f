//! TCP. Each connection of the guest's ends in this process, and a socket of the host's carries its
//! bytes on.

mod connection;
mod stream;

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddrV4;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::epoll::EventFlags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{Ipv4Packet, TcpControl, TcpPacket, TcpRepr};

use self::connection::{Connection, Next};
use crate::addresses::{ClientNames, Flow, GUEST};
use crate::context::{Context, Port, client_share};
use crate::host::{SOCKET_FLAGS, Transport};
use crate::packets;
use crate::poller::Source;
use crate::stack::{BufferSize, Stack};

/// How many connections at a time have buffers of each size. The others have small ones. A buffer
/// cannot grow later, so this is what bounds their memory.
const QUOTAS: [(BufferSize, usize); 2] = [(BufferSize::Large, 32), (BufferSize::Medium, 224)];
/// How long peers have to take the guest's last data once the guest has ended.
const FLUSH_TIME: Duration = Duration::from_secs(5);

pub struct Tcp {
    stack: Stack,
    ports: Vec<Port>,
    connections: HashMap<Flow, Box<Connection>>,
    timers: BTreeSet<(Instant, Flow)>,
    /// The connections of a snapshot that the guest has yet to be probed for.
    lost: Vec<Flow>,
    names: ClientNames,
    limit: usize,
    /// How many of the connections have buffers of each size.
    sizes: HashMap<BufferSize, usize>,
    /// How many of the connections were opened by clients.
    clients: usize,
    /// Whether clients may be waiting in a port's backlog for a connection to close.
    has_backlog: bool,
    has_logged_backlog: bool,
    has_logged_limit: bool,
}

impl Tcp {
    pub fn new(context: &mut Context, ports: Vec<Port>, limit: usize) -> Self {
        Self {
            stack: Stack::new(&mut context.outbox, context.now),
            ports,
            connections: HashMap::new(),
            timers: BTreeSet::new(),
            lost: Vec::new(),
            names: ClientNames::default(),
            limit,
            sizes: HashMap::new(),
            clients: 0,
            has_backlog: false,
            has_logged_backlog: false,
            has_logged_limit: false,
        }
    }

    /// Processes a packet of the guest's, whose IP header has been checked.
    pub fn send(&mut self, context: &mut Context, packet: &Ipv4Packet<&[u8]>) {
        let peer = packet.dst_addr();
        let Ok(segment) = TcpPacket::new_checked(packet.payload()).and_then(|segment| {
            TcpRepr::parse(&segment, &GUEST.into(), &peer.into(), &ChecksumCapabilities::ignored())
        }) else {
            return;
        };
        let peer = SocketAddrV4::new(peer, segment.dst_port);
        let flow = Flow { guest_port: segment.src_port, peer };
        let is_syn = segment.control == TcpControl::Syn && segment.ack_number.is_none();
        if let Some(connection) = self.connections.get_mut(&flow) {
            if !is_syn {
                connection.input(&mut self.stack, context, &segment, packet.as_ref());
                return context.poller.schedule(Source::Connection(flow));
            }
            if !connection.is_replaced_by(&segment) {
                return;
            }
            self.close(context, flow);
        }
        let is_opened = is_syn
            && self.has_room_for_guest()
            && (context.filter.connect(Transport::Tcp, peer))
                .is_some_and(|socket| self.open(context, flow, socket, Some(&segment)));
        if !is_opened {
            self.stack.input(&mut context.outbox, context.now, None, packet.as_ref());
        }
    }

    fn has_room_for_guest(&mut self) -> bool {
        let has_room = self.connections.len() < self.limit;
        if !has_room && !std::mem::replace(&mut self.has_logged_limit, true) {
            tracing::warn!(
                "the guest has reached its limit of {} TCP connections, so new ones are refused \
                 until it closes some",
                self.limit
            );
        }
        has_room
    }

    /// Accepts one client of a published port. At the limit, clients wait in the backlog, where
    /// they cost this process nothing.
    pub fn serve_port(&mut self, context: &mut Context, index: usize) {
        if self.connections.len() >= self.limit || self.clients >= client_share(self.limit) {
            self.has_backlog = true;
            if !std::mem::replace(&mut self.has_logged_backlog, true) {
                tracing::warn!(
                    "the guest has {} clients of published ports, so new ones wait until some close",
                    self.clients
                );
            }
            return;
        }
        let port = &self.ports[index];
        match net::acceptfrom_with(&port.socket, SOCKET_FLAGS) {
            Ok((socket, from)) => {
                let client = from.and_then(|from| from.try_into().ok());
                let is_taken = |flow| self.connections.contains_key(&flow);
                let flow = self.names.assign(client, port.guest_port, is_taken);
                self.open(context, flow, socket, None);
            }
            Err(Errno::AGAIN) => return,
            Err(Errno::CONNABORTED | Errno::INTR) => {}
            // The host is short of descriptors or of memory, so trying again at once would spin.
            Err(_) => {
                self.has_backlog = true;
                return;
            }
        }
        context.poller.schedule(Source::TcpPort(index));
    }

    /// Adds a connection, and returns whether that has worked. Its socket's first event starts it.
    fn open(
        &mut self,
        context: &mut Context,
        flow: Flow,
        socket: OwnedFd,
        syn: Option<&TcpRepr<'_>>,
    ) -> bool {
        let is_free = |&(size, quota): &(_, usize)| self.sizes.get(&size) < Some(&quota);
        let size = QUOTAS.into_iter().find(is_free).map_or(BufferSize::Small, |(size, _)| size);
        let connection = Box::new(Connection::new(flow, socket, size, syn));
        if context.poller.watch(&connection.stream.socket, Source::Connection(flow)).is_err() {
            return false;
        }
        *self.sizes.entry(size).or_default() += 1;
        self.clients += usize::from(connection.is_from_client());
        self.connections.insert(flow, connection);
        true
    }

    fn close(&mut self, context: &mut Context, flow: Flow) {
        let Some(connection) = self.connections.remove(&flow) else { return };
        self.sizes.entry(connection.size).and_modify(|count| *count -= 1);
        self.clients -= usize::from(connection.is_from_client());
        if let Some(time) = connection.timer {
            self.timers.remove(&(time, flow));
        }
        context.poller.cancel(Source::Connection(flow));
        if std::mem::take(&mut self.has_backlog) {
            (0..self.ports.len()).for_each(|index| context.poller.schedule(Source::TcpPort(index)));
        }
    }

    pub fn flows(&self) -> impl Iterator<Item = Flow> {
        self.connections.keys().chain(&self.lost).copied()
    }

    pub fn set_lost_connections(
        &mut self,
        context: &mut Context,
        flows: impl IntoIterator<Item = Flow>,
    ) {
        self.lost = flows.into_iter().take(2 * self.limit).collect();
        context.poller.schedule(Source::LostConnections);
    }

    /// Sends the guest a SYN on one lost connection. A reset needs the exact sequence number, and
    /// the guest's challenge ACK (RFC 5961) supplies that. It is then answered like any segment
    /// that belongs to no connection.
    pub fn probe_lost_connection(&mut self, context: &mut Context) {
        if let Some(flow) = self.lost.pop() {
            packets::push_syn(&mut context.outbox, flow);
            context.poller.schedule(Source::LostConnections);
        }
    }

    pub fn notice(&mut self, flow: Flow, events: EventFlags) {
        if let Some(connection) = self.connections.get_mut(&flow) {
            connection.stream.notice(events);
        }
    }

    pub fn serve_connection(&mut self, context: &mut Context, flow: Flow) {
        let Some(connection) = self.connections.get_mut(&flow) else { return };
        let Next::Turn(due) = connection.take_turn(&mut self.stack, context) else {
            return self.close(context, flow);
        };
        if let Some(time) = std::mem::replace(&mut connection.timer, due) {
            self.timers.remove(&(time, flow));
        }
        self.timers.extend(due.map(|time| (time, flow)));
    }

    /// Schedules the connections whose timers have expired. Returns when the next one will.
    pub fn expire_timers(&mut self, context: &mut Context) -> Option<Instant> {
        loop {
            let &(time, flow) = self.timers.first()?;
            if time > context.now {
                return Some(time);
            }
            self.timers.pop_first();
            context.poller.schedule(Source::Connection(flow));
        }
    }

    /// Gives the host the data that has been acknowledged to the guest, and closes every
    /// connection. Those whose streams are not whole by then are reset.
    pub fn shut_down(&mut self) {
        let deadline = Instant::now() + FLUSH_TIME;
        self.timers.clear();
        self.sizes.clear();
        self.clients = 0;
        let mut connections: Vec<_> = self.connections.drain().map(|(_, open)| open).collect();
        loop {
            connections.retain_mut(|connection| {
                connection.stream.is_writable = true;
                !connection.flush()
            });
            let left = deadline.checked_duration_since(Instant::now());
            let Some(left) = left.filter(|_| !connections.is_empty()) else { break };
            let sockets = connections.iter().map(|connection| &connection.stream.socket);
            let mut sockets: Vec<_> = sockets.map(|fd| PollFd::new(fd, PollFlags::OUT)).collect();
            let _ = poll(&mut sockets, Some(&Timespec::try_from(left).unwrap_or_default()));
        }
        if !connections.is_empty() {
            tracing::warn!(
                "{} of the guest's TCP connections were reset, since their peers had not taken \
                 the last data {FLUSH_TIME:?} after the guest ended",
                connections.len()
            );
        }
    }
}
