//! The network as its owner sees it, and the sorting of the guest's frames by protocol.

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context as _;
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{
    EthernetAddress, EthernetFrame, EthernetProtocol, IpProtocol, Ipv4Packet, Ipv4Repr,
};

use crate::addresses::{Flow, GATEWAY, GUEST, NAMESERVERS, is_unicast};
use crate::context::{Context, publish};
use crate::filter::Filter;
use crate::host::{self, Host, System, Transport};
use crate::outbox::{Frame, GATEWAY_MAC, Outbox};
use crate::packets;
use crate::poller::{Poller, Source};
use crate::resolvers::Resolvers;
use crate::settings::{Allow, Settings};
use crate::tcp::Tcp;
use crate::udp::Udp;

/// The most TCP connections that a guest has at once, and the most UDP flows. Each of the two also
/// gets no more than a quarter of the process's limit on open files.
pub const MAX_FLOWS: usize = 1024;
const TURNS_PER_POLL: usize = 64;

/// One guest's network.
pub struct Network {
    context: Context,
    tcp: Tcp,
    udp: Udp,
    nameservers: usize,
    resolver_options: String,
}

impl Network {
    /// Binds the published ports, reads the host's resolvers, and raises the limit on open files.
    /// This must be called before the process is confined.
    pub fn open(settings: &Settings) -> anyhow::Result<Self> {
        let host = System::open(settings.allowed.contains(&Allow::Public))?;
        Self::with_host(settings, Box::new(host))
    }

    /// Like [`Self::open`], but with the sockets that `host` supplies.
    pub fn with_host(settings: &Settings, mut host: Box<dyn Host>) -> anyhow::Result<Self> {
        let has_dns = settings.allowed.contains(&Allow::Dns);
        let resolvers = has_dns.then(|| Resolvers::read(&settings.resolvers)).transpose()?;
        let Resolvers { servers, options } = resolvers.unwrap_or_default();
        let nameservers = servers.len();
        let limit = MAX_FLOWS.min(host::raise_file_limit() / 4);
        let mut poller = Poller::new().context("cannot create the network's epoll instance")?;
        let tcp_ports = publish(&mut *host, &mut poller, &settings.published, Transport::Tcp)?;
        let udp_ports = publish(&mut *host, &mut poller, &settings.published, Transport::Udp)?;
        let mut context = Context {
            filter: Filter::new(settings.allowed.clone(), servers, host),
            outbox: Outbox::new(GATEWAY_MAC),
            poller,
            now: Instant::now(),
        };
        Ok(Self {
            tcp: Tcp::new(&mut context, tcp_ports, limit),
            udp: Udp::new(udp_ports, limit),
            context,
            nameservers,
            resolver_options: options,
        })
    }

    /// The addresses for the guest's `resolv.conf`. There are none unless DNS is allowed.
    pub fn nameservers(&self) -> Vec<IpAddr> {
        NAMESERVERS.into_iter().take(self.nameservers).map(IpAddr::V4).collect()
    }

    /// The `search`, `domain` and `options` lines of the host's `resolv.conf`, each with its
    /// newline. There are none unless DNS is allowed.
    pub fn resolver_options(&self) -> String {
        self.resolver_options.clone()
    }

    /// Sets the address that frames go to, until the guest sends from another.
    pub fn set_guest_mac(&mut self, mac: [u8; 6]) {
        self.context.outbox.guest_mac = EthernetAddress(mac);
    }

    /// Whether there is room for the answer to another frame. If not, [`Self::send`] drops it, so
    /// the guest's frames should wait until it has taken those that are queued for it.
    pub fn can_send(&self) -> bool {
        self.context.outbox.has_room_for_answers()
    }

    /// Processes an Ethernet frame of the guest's. Its checksums are ignored, and it may be longer
    /// than the MTU, so the guest can offload both checksums and TCP segmentation.
    pub fn send(&mut self, frame: &[u8], now: Instant) {
        let Some(frame) = EthernetFrame::new_checked(frame).ok().filter(|_| self.can_send()) else {
            return;
        };
        self.context.now = now;
        match frame.ethertype() {
            EthernetProtocol::Arp => {
                packets::answer_arp(&mut self.context.outbox, frame.payload(), |wanted| {
                    wanted != GUEST
                });
            }
            EthernetProtocol::Ipv4 => self.send_ip(frame.src_addr(), frame.payload()),
            _ => {}
        }
    }

    fn send_ip(&mut self, mac: EthernetAddress, packet: &[u8]) {
        let packet = Ipv4Packet::new_unchecked(packet);
        // Parsing checks the lengths, and refuses fragments.
        let Ok(header) = Ipv4Repr::parse(&packet, &ChecksumCapabilities::ignored()) else { return };
        if header.src_addr != GUEST || !is_unicast(header.dst_addr) {
            return;
        }
        let context = &mut self.context;
        context.outbox.guest_mac = mac;
        match header.next_header {
            IpProtocol::Tcp => self.tcp.send(context, &packet),
            IpProtocol::Udp => self.udp.send(context, header.dst_addr, packet.payload()),
            IpProtocol::Icmp if header.dst_addr == GATEWAY => {
                packets::answer_ping(&mut context.outbox, packet.payload());
            }
            _ => {}
        }
    }

    /// Does a bounded batch of work on the host's sockets, which may queue frames for the guest.
    pub fn poll(&mut self, now: Instant) {
        let context = &mut self.context;
        context.now = now;
        context.poller.collect(|source, events| {
            if let Source::Connection(flow) = source {
                self.tcp.notice(flow, events);
            }
        });
        self.tcp.expire_timers(context);
        for _ in 0..TURNS_PER_POLL {
            if !context.outbox.has_room_for_data() {
                break;
            }
            match context.poller.take_next() {
                Some(Source::LostConnections) => self.tcp.probe_lost_connection(context),
                Some(Source::TcpPort(index)) => self.tcp.serve_port(context, index),
                Some(Source::Connection(flow)) => self.tcp.serve_connection(context, flow),
                Some(Source::UdpPort(index)) => self.udp.serve_port(context, index),
                Some(Source::UdpFlow(flow)) => self.udp.serve_flow(context, flow),
                None => break,
            }
        }
    }

    /// Whether a frame is queued for the guest.
    pub fn has_frames(&self) -> bool {
        !self.context.outbox.is_empty()
    }

    /// Removes the oldest frame that is queued for the guest, and passes it to `deliver`.
    pub fn receive<T>(&mut self, deliver: impl FnOnce(Frame<'_>) -> T) -> Option<T> {
        self.context.outbox.pop().map(deliver)
    }

    /// When to poll again even if no frame is sent or received, and [`Self::events`] stays quiet.
    /// This is `None` once the network has been idle for a moment.
    pub fn next_poll(&mut self) -> Option<Instant> {
        let timer = self.tcp.expire_timers(&mut self.context);
        let Context { outbox, poller, now, .. } = &mut self.context;
        if poller.has_work() && outbox.has_room_for_data() {
            return Some(*now);
        }
        timer.into_iter().chain(outbox.free_if_idle(*now)).min()
    }

    /// A descriptor that is readable when the network should be polled.
    pub fn events(&self) -> Arc<OwnedFd> {
        Arc::clone(self.context.poller.descriptor())
    }

    /// The TCP connections that the guest may have, for a snapshot.
    pub fn connections(&self) -> Vec<Flow> {
        self.tcp.flows().collect()
    }

    /// Has a clone's guest reset the [connections](Self::connections) that it was saved with. A
    /// program that only waits for data would otherwise never learn that they are gone.
    pub fn reset_lost_connections(&mut self, flows: impl IntoIterator<Item = Flow>) {
        self.tcp.set_lost_connections(&mut self.context, flows);
    }

    /// Closes every TCP connection, after a bounded wait for peers to take the guest's last data. A
    /// peer whose stream is not whole gets a reset. Dropping the network does the same.
    pub fn shut_down(&mut self) {
        self.tcp.shut_down();
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.shut_down();
    }
}
