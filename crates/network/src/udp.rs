//! UDP. A flow that the guest starts has a connected socket, so only its peer can answer. A flow
//! that a client starts shares the socket of its published port.

use std::collections::HashMap;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags};
use smoltcp::wire::UdpPacket;

use crate::addresses::{ClientNames, Flow};
use crate::context::{Context, Port, client_share};
use crate::host::Transport;
use crate::packets;
use crate::poller::Source;

const DATAGRAMS_PER_TURN: usize = 16;
/// A flow that has been unused for this long is closed when another is opened. No timer runs.
const IDLE_TIME: Duration = Duration::from_secs(180);

/// The index of a published port, and the address of a client of it.
type Client = (usize, SocketAddr);

enum Peer {
    Connected(OwnedFd),
    Client(Client),
}

struct Entry {
    peer: Peer,
    last_used: Instant,
}

pub struct Udp {
    ports: Vec<Port>,
    flows: HashMap<Flow, Entry>,
    clients: HashMap<Client, Flow>,
    names: ClientNames,
    limit: usize,
}

impl Udp {
    pub fn new(ports: Vec<Port>, limit: usize) -> Self {
        let names = ClientNames::default();
        Self { ports, flows: HashMap::new(), clients: HashMap::new(), names, limit }
    }

    /// Sends on a datagram of the guest's.
    pub fn send(&mut self, context: &mut Context, destination: Ipv4Addr, datagram: &[u8]) {
        let Ok(datagram) = UdpPacket::new_checked(datagram) else { return };
        let peer = SocketAddrV4::new(destination, datagram.dst_port());
        let flow = Flow { guest_port: datagram.src_port(), peer };
        if !self.flows.contains_key(&flow)
            && peer.port() != 0
            && let Some(socket) = context.filter.connect(Transport::Udp, peer)
            && context.poller.watch(&socket, Source::UdpFlow(flow)).is_ok()
        {
            self.insert(context, flow, Peer::Connected(socket));
        }
        let Some(entry) = self.flows.get_mut(&flow) else {
            return packets::refuse_datagram(&mut context.outbox, flow);
        };
        entry.last_used = context.now;
        let data = datagram.payload();
        let sent = match &entry.peer {
            Peer::Connected(socket) => net::send(socket, data, SendFlags::NOSIGNAL),
            Peer::Client((port, client)) => {
                net::sendto(&self.ports[*port].socket, data, SendFlags::NOSIGNAL, client)
            }
        };
        // After any other error the datagram is lost, as on a congested network.
        if sent == Err(Errno::CONNREFUSED) {
            packets::refuse_datagram(&mut context.outbox, flow);
        }
    }

    /// Passes the guest the answers to a flow that it has started.
    pub fn serve_flow(&mut self, context: &mut Context, flow: Flow) {
        let Some(Entry { peer: Peer::Connected(socket), last_used }) = self.flows.get_mut(&flow)
        else {
            return;
        };
        *last_used = context.now;
        take_turn(context, Source::UdpFlow(flow), |Context { outbox, .. }| {
            match net::recv(&*socket, packets::datagram_buffer(outbox), RecvFlags::TRUNC) {
                Ok((_, length)) => packets::push_datagram(outbox, flow, length),
                Err(Errno::CONNREFUSED) => packets::refuse_datagram(outbox, flow),
                Err(error) => return Err(error),
            }
            Ok(())
        });
    }

    /// Passes the guest the datagrams that have come to a published port.
    pub fn serve_port(&mut self, context: &mut Context, port: usize) {
        take_turn(context, Source::UdpPort(port), |context| {
            let buffer = packets::datagram_buffer(&mut context.outbox);
            let (_, length, from) =
                net::recvfrom(&self.ports[port].socket, buffer, RecvFlags::TRUNC)?;
            if let Some(client) = from.and_then(|from| from.try_into().ok()) {
                let flow = self.flow_of(context, (port, client));
                packets::push_datagram(&mut context.outbox, flow, length);
            }
            Ok(())
        });
    }

    fn flow_of(&mut self, context: &mut Context, client: Client) -> Flow {
        if let Some(&flow) = self.clients.get(&client) {
            self.flows.entry(flow).and_modify(|entry| entry.last_used = context.now);
            return flow;
        }
        let (port, address) = client;
        let is_taken = |flow| self.flows.contains_key(&flow);
        let flow = self.names.assign(Some(address), self.ports[port].guest_port, is_taken);
        self.insert(context, flow, Peer::Client(client));
        self.clients.insert(client, flow);
        flow
    }

    /// Adds a flow. The least recently used one makes way if it is idle, or if there is no room.
    fn insert(&mut self, context: &mut Context, flow: Flow, peer: Peer) {
        let is_client = |peer: &Peer| matches!(peer, Peer::Client(_));
        let replaces_client = is_client(&peer) && self.clients.len() >= client_share(self.limit);
        let is_full = replaces_client || self.flows.len() >= self.limit;
        let candidates =
            self.flows.iter().filter(|(_, entry)| !replaces_client || is_client(&entry.peer));
        if let Some((&oldest, entry)) = candidates.min_by_key(|(_, entry)| entry.last_used)
            && (is_full || context.now >= entry.last_used + IDLE_TIME)
        {
            context.poller.cancel(Source::UdpFlow(oldest));
            if let Some(Entry { peer: Peer::Client(client), .. }) = self.flows.remove(&oldest) {
                self.clients.remove(&client);
            }
        }
        self.flows.insert(flow, Entry { peer, last_used: context.now });
    }
}

/// Receives datagrams until the socket is empty, or else schedules it for another turn.
fn take_turn(
    context: &mut Context,
    source: Source,
    mut receive: impl FnMut(&mut Context) -> Result<(), Errno>,
) {
    for _ in 0..DATAGRAMS_PER_TURN {
        if !context.outbox.has_room_for_data() {
            break;
        }
        // Any other error comes from an ICMP message, and is reported only once.
        if receive(context) == Err(Errno::AGAIN) {
            return;
        }
    }
    context.poller.schedule(source);
}
