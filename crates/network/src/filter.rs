//! Decides what the guest may connect to. Every outbound socket is opened here.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;

use ipnet::Ipv4Net;

use crate::addresses::{DNS_PORT, GATEWAY, NAMESERVERS, SUBNET};
use crate::host::{Host, Transport};
use crate::settings::Allow;

/// A guest can cause any number of refusals, so only this many different ones are logged.
const LOGGED_REFUSALS: usize = 5;

/// The ranges that are not public.
const SPECIAL_PURPOSE: [Ipv4Net; 16] = [
    range([0, 0, 0, 0], 8),        // this network
    range([10, 0, 0, 0], 8),       // private
    range([100, 64, 0, 0], 10),    // carrier-grade NAT
    range([127, 0, 0, 0], 8),      // loopback
    range([168, 63, 129, 16], 32), // Azure's services for its virtual machines
    range([169, 254, 0, 0], 16),   // link-local, with most clouds' metadata services
    range([172, 16, 0, 0], 12),    // private
    range([192, 0, 0, 0], 24),     // protocol assignments
    range([192, 0, 2, 0], 24),     // documentation
    range([192, 88, 99, 0], 24),   // 6to4 relays
    range([192, 168, 0, 0], 16),   // private
    range([198, 18, 0, 0], 15),    // benchmarking
    range([198, 51, 100, 0], 24),  // documentation
    range([203, 0, 113, 0], 24),   // documentation
    range([224, 0, 0, 0], 4),      // multicast
    range([240, 0, 0, 0], 4),      // reserved, and broadcast
];

const fn range([a, b, c, d]: [u8; 4], bits: u8) -> Ipv4Net {
    Ipv4Net::new_assert(Ipv4Addr::new(a, b, c, d), bits)
}

/// Why a destination is refused.
#[derive(Clone, Copy, PartialEq)]
enum Refusal {
    /// No rule allows this address of the host's.
    NotAllowed(SocketAddrV4),
    /// The destination is a resolver, and DNS is not allowed.
    NoDns,
    /// Nothing is there, whatever is allowed.
    Unreachable,
}

pub struct Filter {
    allowed: Vec<Allow>,
    /// This is empty unless DNS is allowed.
    resolvers: Vec<SocketAddr>,
    host: Box<dyn Host>,
    logged: Vec<Refusal>,
}

impl Filter {
    pub fn new(allowed: Vec<Allow>, resolvers: Vec<SocketAddr>, host: Box<dyn Host>) -> Self {
        Self { allowed, resolvers, host, logged: Vec::new() }
    }

    /// Starts to connect to what `destination`, a unicast address, stands for. Returns `None` if
    /// that is refused, or fails at once.
    pub fn connect(&mut self, transport: Transport, destination: SocketAddrV4) -> Option<OwnedFd> {
        let address = self.judge(destination).map_err(|refusal| self.log(refusal)).ok()?;
        self.host.connect(transport, address).ok()
    }

    /// Translates a destination to the address that the host would connect to, and judges that.
    fn judge(&mut self, destination: SocketAddrV4) -> Result<SocketAddr, Refusal> {
        let port = destination.port();
        let ip = match *destination.ip() {
            GATEWAY => Ipv4Addr::LOCALHOST,
            ip if SUBNET.contains(&ip) => return self.resolver_at(destination),
            ip => ip,
        };
        let is_listed = self.allowed.iter().any(|rule| {
            matches!(rule, Allow::Range { addresses, port: only }
                if addresses.contains(&ip) && only.is_none_or(|only| only == port))
        });
        if is_listed || self.allowed.contains(&Allow::Public) && self.is_public(ip)? {
            Ok((ip, port).into())
        } else {
            Err(Refusal::NotAllowed(SocketAddrV4::new(ip, port)))
        }
    }

    fn resolver_at(&self, destination: SocketAddrV4) -> Result<SocketAddr, Refusal> {
        let index = NAMESERVERS.iter().position(|ip| ip == destination.ip());
        let index = index.filter(|_| destination.port() == DNS_PORT).ok_or(Refusal::Unreachable)?;
        if self.resolvers.is_empty() {
            return Err(Refusal::NoDns);
        }
        self.resolvers.get(index).copied().ok_or(Refusal::Unreachable)
    }

    fn is_public(&mut self, ip: Ipv4Addr) -> Result<bool, Refusal> {
        if SPECIAL_PURPOSE.iter().any(|range| range.contains(&ip)) {
            return Ok(false);
        }
        self.host.is_remote(ip).map_err(|_| Refusal::Unreachable)
    }

    fn log(&mut self, refusal: Refusal) {
        if self.logged.len() == LOGGED_REFUSALS || self.logged.contains(&refusal) {
            return;
        }
        let (what, rule) = match refusal {
            Refusal::NotAllowed(address) if address.ip().is_loopback() => {
                (format!("the host's {address}"), address.to_string())
            }
            Refusal::NotAllowed(address) => (address.to_string(), address.to_string()),
            Refusal::NoDns => ("a resolver".into(), "dns".into()),
            Refusal::Unreachable => return,
        };
        self.logged.push(refusal);
        let is_last = self.logged.len() == LOGGED_REFUSALS;
        let last = if is_last { "; no more of these are logged" } else { "" };
        tracing::warn!("the guest may not reach {what}; `--allow {rule}` would let it{last}");
    }
}
