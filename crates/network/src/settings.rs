//! What a guest may reach and which of its ports are published, as users write them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use ipnet::Ipv4Net;

use crate::addresses::{GATEWAY, SUBNET};
use crate::host::Transport;

/// The settings of a network. With the default, the guest reaches nothing.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Everything that the guest may connect to.
    pub allowed: Vec<Allow>,
    /// The host's ports that lead to the guest.
    pub published: Vec<Publish>,
    /// The resolvers that answer the guest's queries. If there are none, the host's do.
    pub resolvers: Vec<IpAddr>,
}

impl Settings {
    /// Whether the guest may open connections, for which the process must create sockets.
    pub fn connects_out(&self) -> bool {
        !self.allowed.is_empty()
    }
}

/// Destinations that the guest may connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Allow {
    /// The resolvers.
    Dns,
    /// Every address that is neither reserved for a special purpose nor the host's own.
    Public,
    /// A range of addresses, over TCP and UDP.
    Range {
        /// The addresses, as the host knows them.
        addresses: Ipv4Net,
        /// The only port that is allowed, if not all are.
        port: Option<u16>,
    },
}

/// Parses `ADDRESS[/BITS][:PORT]`, `dns` or `public`.
impl FromStr for Allow {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "dns" => return Ok(Self::Dns),
            "public" => return Ok(Self::Public),
            _ => {}
        }
        let before_bits = text.split('/').next().unwrap_or(text);
        if text.starts_with('[') || before_bits.parse::<Ipv6Addr>().is_ok() {
            return Err("the user-mode network has no IPv6; give an IPv4 address".into());
        }
        let (range, port) = split_off(text, ':');
        let (address, bits) = split_off(range, '/');
        let address = address.parse().map_err(|_| {
            format!(
                "{address:?} is not an IPv4 address; give ADDRESS[/BITS][:PORT], `dns` or `public` \
                 (names are not looked up)"
            )
        })?;
        let bits = bits.unwrap_or("32");
        let addresses = bits.parse().ok().and_then(|bits| Ipv4Net::new(address, bits).ok());
        let addresses =
            addresses.ok_or_else(|| format!("{bits:?} is not a prefix length from 0 to 32"))?;
        if SUBNET.contains(&addresses) {
            return Err(format!(
                "{} is the guest's own subnet; allow 127.0.0.1 for the host, which the guest \
                 reaches at {GATEWAY}, or `dns` for the resolvers",
                SUBNET.trunc()
            ));
        }
        Ok(Self::Range { addresses, port: port.map(parse_port).transpose()? })
    }
}

/// A port of the host that leads to one of the guest's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Publish {
    pub(crate) host: SocketAddr,
    pub(crate) guest_port: u16,
    pub(crate) transport: Transport,
}

/// Parses `[ADDRESS:]HOST_PORT:PORT[/udp|/tcp]`.
impl FromStr for Publish {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (ports, transport) = match split_off(text, '/') {
            (ports, None | Some("tcp")) => (ports, Transport::Tcp),
            (ports, Some("udp")) => (ports, Transport::Udp),
            (_, Some(other)) => return Err(format!("{other:?} is neither `tcp` nor `udp`")),
        };
        let (host, guest_port) =
            ports.rsplit_once(':').ok_or("give [ADDRESS:]HOST_PORT:PORT[/udp], such as 8080:80")?;
        let (address, host_port) = match host.rsplit_once(':') {
            Some((address, port)) => (parse_address(address)?, port),
            None => (Ipv4Addr::LOCALHOST.into(), host),
        };
        let host = SocketAddr::new(address, parse_port(host_port)?);
        Ok(Self { host, guest_port: parse_port(guest_port)?, transport })
    }
}

fn split_off(text: &str, separator: char) -> (&str, Option<&str>) {
    text.split_once(separator).map_or((text, None), |(front, back)| (front, Some(back)))
}

fn parse_port(text: &str) -> Result<u16, String> {
    let port = text.parse().ok().filter(|&port| port != 0);
    port.ok_or_else(|| format!("{text:?} is not a port from 1 to 65535"))
}

fn parse_address(text: &str) -> Result<IpAddr, String> {
    let address = match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        Some(inner) => inner.parse().map(|address: Ipv6Addr| address.to_canonical()),
        None => text.parse().map(IpAddr::V4),
    };
    address.map_err(|_| format!("{text:?} is not an IPv4 address, or an IPv6 address in brackets"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_published_on_loopback_unless_an_address_is_given() {
        for (text, host, transport) in [
            ("8080:80", "127.0.0.1:8080", Transport::Tcp),
            ("0.0.0.0:8080:80/tcp", "0.0.0.0:8080", Transport::Tcp),
            ("[::1]:8080:80/udp", "[::1]:8080", Transport::Udp),
        ] {
            let expected = Publish { host: host.parse().unwrap(), guest_port: 80, transport };
            assert_eq!(text.parse(), Ok(expected));
        }
    }

    #[test]
    fn an_error_names_the_part_that_is_wrong() {
        for (text, part) in [
            ("80", "HOST_PORT:PORT"),
            ("0:80", "\"0\" is not a port"),
            ("80:65536", "\"65536\" is not a port"),
            ("::1:80:80", "in brackets"),
            ("80:80/sctp", "\"sctp\""),
        ] {
            assert!(text.parse::<Publish>().unwrap_err().contains(part), "{text}");
        }
        for (text, part) in [
            ("example.org:443", "names are not looked up"),
            ("::ffff:127.0.0.1", "no IPv6"),
            ("2001:db8::/32", "no IPv6"),
            ("[::1]:80", "no IPv6"),
            ("10.0.0.0/33", "\"33\" is not a prefix length"),
            ("10.0.0.1:", "\"\" is not a port"),
            ("10.0.2.2:80", "allow 127.0.0.1"),
        ] {
            assert!(text.parse::<Allow>().unwrap_err().contains(part), "{text}");
        }
    }
}
