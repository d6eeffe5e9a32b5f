//! The addresses of the guest's subnet, and the flows between the guest and its peers.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};

use ipnet::Ipv4Net;

/// The guest's address.
pub const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
/// The length of the prefix of the guest's subnet.
pub const PREFIX: u8 = 24;
/// The guest's default gateway. As a destination, it stands for the host's 127.0.0.1.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
/// The MTU of the guest's interface. Large packets make TCP fast, but the guest sets aside this
/// much memory for each of its receive buffers.
pub const MTU: u16 = 32 << 10;

pub const SUBNET: Ipv4Net = Ipv4Net::new_assert(GUEST, PREFIX);
/// The addresses that stand for the host's resolvers, in order.
pub const NAMESERVERS: [Ipv4Addr; 3] =
    [Ipv4Addr::new(10, 0, 2, 3), Ipv4Addr::new(10, 0, 2, 4), Ipv4Addr::new(10, 0, 2, 5)];
pub const DNS_PORT: u16 = 53;

/// The two ends of a TCP connection or of a UDP exchange, as the guest sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow {
    /// The guest's port.
    pub guest_port: u16,
    /// The address and the port of the other end.
    pub peer: SocketAddrV4,
}

impl Flow {
    pub(crate) fn guest(self) -> SocketAddrV4 {
        SocketAddrV4::new(GUEST, self.guest_port)
    }
}

/// Whether an address names a single machine. Linux takes 0.0.0.0 to mean the local one.
pub fn is_unicast(address: Ipv4Addr) -> bool {
    address.octets()[0] != 0
        && !address.is_multicast()
        && !address.is_broadcast()
        && address != SUBNET.broadcast()
}

/// Chooses the address and the port under which the guest sees a client of a published port.
#[derive(Default)]
pub struct ClientNames {
    last_port: u16,
}

impl ClientNames {
    /// A client keeps its own address, unless the guest could not answer to that. `is_taken` must
    /// be false for some port.
    pub fn assign(
        &mut self,
        client: Option<SocketAddr>,
        guest_port: u16,
        is_taken: impl Fn(Flow) -> bool,
    ) -> Flow {
        let is_routable =
            |ip: Ipv4Addr| is_unicast(ip) && !ip.is_loopback() && !SUBNET.contains(&ip);
        let peer = match client {
            Some(SocketAddr::V4(peer)) if is_routable(*peer.ip()) => peer,
            _ => SocketAddrV4::new(GATEWAY, 0),
        };
        let mut flow = Flow { guest_port, peer };
        // Ports are used in turn, so that the guest's TIME-WAIT has ended before one comes again.
        while flow.peer.port() == 0 || is_taken(flow) {
            self.last_port = self.last_port.wrapping_add(1).max(1024);
            flow.peer.set_port(self.last_port);
        }
        flow
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_client_keeps_its_address_if_the_guest_can_answer_to_it() {
        let mut names = ClientNames::default();
        let mut seen = |client: &str, taken: u16| {
            let flow = names.assign(client.parse().ok(), 80, |flow| flow.peer.port() == taken);
            flow.peer.to_string()
        };
        assert_eq!(seen("192.0.2.1:5000", 0), "192.0.2.1:5000");
        assert_eq!(seen("192.0.2.1:5000", 5000), "192.0.2.1:1024");
        assert_eq!(seen("127.0.0.1:5000", 1025), "10.0.2.2:1026");
        assert_eq!(seen("[2001:db8::1]:5000", 0), "10.0.2.2:1027");
        assert_eq!(seen("10.0.2.15:5000", 0), "10.0.2.2:1028");
    }
}
