//! The flags for a guest's network: the user-mode network, or the addresses of its taps.

use std::net::{IpAddr, Ipv4Addr};

use clap::{Args, ValueEnum};
use ebb_jobs::Network;
use ebb_network::{Allow, Publish, Settings};

use super::usage::UsageError;

const FOR_TAPS: [&str; 3] = ["net", "ip", "gateway"];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Kind {
    None,
    User,
}

#[derive(Args)]
#[command(next_help_heading = "Network")]
pub struct NetworkFlags {
    /// `user` is a network that needs no privilege. It reaches public addresses and DNS, and not the
    /// host's own, private or link-local addresses [default: none]
    #[arg(long, value_name = "KIND", conflicts_with_all = FOR_TAPS)]
    network: Option<Kind>,

    /// Let the user-mode network reach only what is listed; may be repeated. `dns` is the resolver,
    /// `public` is every public address, and 127.0.0.1 is the host, at host.ebb.internal
    #[arg(long, value_name = "ADDRESS[/BITS][:PORT]|dns|public", conflicts_with_all = FOR_TAPS)]
    allow: Vec<Allow>,

    /// Lead a port of the host to one of the guest's, on loopback unless an address is given; may be
    /// repeated. Alone, this allows nothing outbound
    #[arg(long, short, value_name = "[ADDRESS:]HOST_PORT:PORT[/udp]", conflicts_with_all = FOR_TAPS)]
    publish: Vec<Publish>,

    /// The IPv4 address of the first --net; repeat it for the following ones
    #[arg(long, value_name = "ADDRESS/PREFIX", value_parser = parse_address)]
    pub ip: Vec<(Ipv4Addr, u8)>,

    /// The gateway for the default route
    #[arg(long, value_name = "ADDRESS", requires = "ip")]
    gateway: Option<Ipv4Addr>,

    /// A name server for the guest [default: on the user-mode network, the host's]
    #[arg(long, value_name = "ADDRESS")]
    dns: Vec<IpAddr>,
}

impl NetworkFlags {
    /// Whether the flags ask for the user-mode network.
    pub fn is_user(&self) -> bool {
        self.network == Some(Kind::User) || !self.allow.is_empty() || !self.publish.is_empty()
    }

    /// Whether the flags ask for something that only ebb's init sets up.
    pub fn needs_init(&self) -> bool {
        self.is_user() || !self.ip.is_empty() || !self.dns.is_empty()
    }

    /// The settings of the user-mode network, if the flags ask for it.
    pub fn user_network(&self) -> Result<Option<Settings>, UsageError> {
        let allowed = match self.network {
            _ if !self.is_user() => return Ok(None),
            Some(Kind::None) => {
                return Err(UsageError(
                    "--publish and --allow need a network; leave out --network none".into(),
                ));
            }
            Some(Kind::User) if self.allow.is_empty() => vec![Allow::Public, Allow::Dns],
            _ => self.allow.clone(),
        };
        if !self.dns.is_empty() && !allowed.contains(&Allow::Dns) {
            return Err(UsageError(
                "the guest may not use the name servers of --dns; add --allow dns".into(),
            ));
        }
        Ok(Some(Settings { allowed, published: self.publish.clone(), resolvers: self.dns.clone() }))
    }

    /// The guest's settings if its interfaces are taps.
    pub fn on_taps(&self) -> Network {
        Network {
            addresses: self.ip.clone(),
            gateway: self.gateway,
            nameservers: self.dns.clone(),
            ..Network::default()
        }
    }
}

fn parse_address(text: &str) -> Result<(Ipv4Addr, u8), &'static str> {
    let parse = || {
        let (address, prefix) = text.split_once('/')?;
        let prefix = prefix.parse().ok().filter(|&bits| bits <= 32)?;
        Some((address.parse().ok()?, prefix))
    };
    parse().ok_or("expected an IPv4 address and its prefix length, such as 192.168.100.2/24")
}
