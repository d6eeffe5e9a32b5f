//! The host's resolvers, from `resolv.conf`.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::{fs, io};

use anyhow::{bail, ensure};

use crate::addresses::{DNS_PORT, NAMESERVERS};

const PATH: &str = "/etc/resolv.conf";

/// Where the guest's queries go. The default has nowhere.
#[derive(Default)]
pub struct Resolvers {
    /// The resolver that each of [`NAMESERVERS`] stands for.
    pub servers: Vec<SocketAddr>,
    /// The `search`, `domain` and `options` lines, each with its newline.
    pub options: String,
}

impl Resolvers {
    /// Reads the host's settings. If any resolvers are `chosen`, they replace the host's.
    pub fn read(chosen: &[IpAddr]) -> anyhow::Result<Self> {
        let most = NAMESERVERS.len();
        ensure!(
            chosen.len() <= most,
            "a guest uses at most {most} resolvers; give fewer with --dns"
        );
        let text = match fs::read(PATH) {
            Ok(text) => text,
            Err(error) if error.kind() == io::ErrorKind::NotFound || !chosen.is_empty() => {
                Vec::new()
            }
            Err(error) => bail!("cannot read {PATH}: {error}; name a resolver with --dns"),
        };
        let mut resolvers = Self::parse(&String::from_utf8_lossy(&text));
        if !chosen.is_empty() {
            resolvers.servers = chosen.iter().map(|&ip| SocketAddr::new(ip, DNS_PORT)).collect();
        }
        Ok(resolvers)
    }

    fn parse(text: &str) -> Self {
        let mut resolvers = Self::default();
        for line in text.lines() {
            let mut words = line.split([' ', '\t', '#', ';']);
            match words.next() {
                Some("nameserver") => {
                    resolvers.servers.extend(words.find(|word| !word.is_empty()).and_then(server));
                }
                Some("search" | "domain" | "options") => resolvers.options.extend([line, "\n"]),
                _ => {}
            }
        }
        resolvers.servers.truncate(NAMESERVERS.len());
        if resolvers.servers.is_empty() {
            // The C library has the same default.
            resolvers.servers.push((Ipv4Addr::LOCALHOST, DNS_PORT).into());
        }
        resolvers
    }
}

/// Parses a resolver's address. A link-local one has its interface after a `%`.
fn server(text: &str) -> Option<SocketAddr> {
    let Some((address, zone)) = text.split_once('%') else {
        return Some(SocketAddr::new(text.parse().ok()?, DNS_PORT));
    };
    let index = fs::read_to_string(format!("/sys/class/net/{zone}/ifindex"));
    let index = index.as_deref().unwrap_or(zone).trim().parse().ok()?;
    Some(SocketAddrV6::new(address.parse().ok()?, DNS_PORT, 0, index).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_three_valid_resolvers_and_the_options_are_taken() {
        let resolvers = Resolvers::parse(
            "# nameserver 192.0.2.9\nnameserver  127.0.0.53 # stub\nnameserver junk\n\
             search a.example b.example\nnameserver\tfe80::1%7\nnameserver ::1\n\
             nameserver 192.0.2.4\nsortlist 10.0.0.0\noptions ndots:2",
        );
        let servers: Vec<_> = resolvers.servers.iter().map(ToString::to_string).collect();
        assert_eq!(servers, ["127.0.0.53:53", "[fe80::1%7]:53", "[::1]:53"]);
        assert_eq!(resolvers.options, "search a.example b.example\noptions ndots:2\n");
        assert_eq!(Resolvers::parse("").servers, ["127.0.0.1:53".parse().unwrap()]);
    }
}
