//! Copying what CNI has set up in a pod's network namespace into its guest.
//!
//! Addresses, routes, rules and neighbours travel as the kernel's own messages, so they keep every
//! option that a plugin may have given them. Only the indexes of their interfaces are changed.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;

use rustix::io::{Errno, Result};
use serde::{Deserialize, Serialize};

use super::netlink::{CREATE, CREATE_ONLY, Socket, attribute, attributes, find, half_word, word};

/// The request that lists a kind of thing has this much added to the one that makes it.
const LIST: u16 = 2;
const NEW_LINK: u16 = 16;
const LINK_HEADER_BYTES: usize = 16;
const LINK_ADDRESS: u16 = 1;
const LINK_NAME: u16 = 3;
const LINK_MTU: u16 = 4;
const ETHERNET: u16 = 1;
const UP: u32 = 1;
/// The index of the loopback interface in every namespace.
const LOOPBACK: u32 = 1;

const IPV4: u8 = 2;
const IPV6: u8 = 10;
/// The start of an IPv6 link-local address. The guest makes the same one from its MAC address.
const LINK_LOCAL: [u8; 2] = [0xfe, 0x80];
/// The attribute that has an address, or a route's destination.
const ADDRESS: u16 = 1;
const ADDRESS_FLAGS: u16 = 8;
/// `IFA_F_NODAD`, since the host has checked the address, and `IFA_F_NOPREFIXROUTE`, since a plugin
/// may have removed that route.
const AS_GIVEN: u32 = 0x2 | 0x200;
const ROUTE_INTERFACE: u16 = 4;
const ROUTE_GATEWAY: u16 = 5;
const ROUTE_VIA: u16 = 18;
/// The table that the kernel fills from the addresses.
const LOCAL_TABLE: u8 = 255;
/// The only flag of a route that is not a report of its state.
const ON_LINK: u32 = 4;
const PERMANENT: u16 = 0x80;
const RULE_PROTOCOL: u16 = 21;
const BY_KERNEL: u8 = 2;

/// A network interface.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Link {
    /// Its index in its namespace.
    pub index: u32,
    /// Its name.
    pub name: String,
    /// Its MAC address, or `None` if it is not an Ethernet interface.
    pub mac: Option<[u8; 6]>,
    /// Its MTU.
    pub mtu: u32,
    /// Whether it is up.
    pub is_up: bool,
}

/// The settings of a network namespace.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Network {
    /// The interfaces that are up, apart from the loopback. The guest has them in this order.
    pub links: Vec<Link>,
    /// The bodies of the messages that make the rest, in an order in which they can be applied.
    entries: Vec<(Kind, Vec<u8>)>,
}

/// The value is the request that makes such an entry.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Kind {
    Address = 20,
    Route = 24,
    Neighbour = 28,
    Rule = 32,
}

impl Kind {
    fn header_bytes(self) -> usize {
        if self == Self::Address { 8 } else { 12 }
    }

    /// Whether a guest would lack this entry if it were not copied.
    fn is_needed(self, body: &[u8]) -> bool {
        let Some((header, rest)) = body.split_at_checked(self.header_bytes()) else { return false };
        let is_link_local = header[0] == IPV6
            && find(rest, ADDRESS).is_some_and(|address| address.starts_with(&LINK_LOCAL));
        [IPV4, IPV6].contains(&header[0])
            && match self {
                Self::Address => !is_link_local,
                Self::Route => !is_link_local && header[4] != LOCAL_TABLE,
                Self::Neighbour => half_word(header, 8) & PERMANENT != 0,
                Self::Rule => find(rest, RULE_PROTOCOL) != Some(&[BY_KERNEL]),
            }
    }

    /// Makes the request that adds an entry in the guest. Returns `None` for an entry on an
    /// interface for which `map` has no index.
    fn request(self, body: &[u8], map: impl Fn(u32) -> Option<u32>) -> Option<Vec<u8>> {
        let (header, rest) = body.split_at_checked(self.header_bytes())?;
        let mut request = Vec::from(header);
        let mut replace = |offset: usize, value: u32| {
            request[offset..][..4].copy_from_slice(&value.to_ne_bytes());
        };
        match self {
            Self::Address | Self::Neighbour => replace(4, map(word(header, 4))?),
            Self::Route => replace(8, word(header, 8) & ON_LINK),
            Self::Rule => {}
        }
        for (kind, value) in attributes(rest) {
            request.extend(match (self, kind) {
                (Self::Address, ADDRESS_FLAGS) => attribute(kind, &AS_GIVEN.to_ne_bytes()),
                (Self::Route, ROUTE_INTERFACE) => {
                    attribute(kind, &map(word(value, 0))?.to_ne_bytes())
                }
                _ => attribute(kind, value),
            });
        }
        Some(request)
    }
}

/// Lists the interfaces of the socket's namespace.
pub fn links(socket: &Socket) -> Result<Vec<Link>> {
    let parse = |body: &Vec<u8>| {
        let rest = body.get(LINK_HEADER_BYTES..)?;
        let mac = find(rest, LINK_ADDRESS).filter(|_| half_word(body, 2) == ETHERNET);
        Some(Link {
            index: word(body, 4),
            name: CStr::from_bytes_until_nul(find(rest, LINK_NAME)?).ok()?.to_string_lossy().into(),
            mac: mac.and_then(|mac| mac.try_into().ok()),
            mtu: word(find(rest, LINK_MTU)?, 0),
            is_up: word(body, 8) & UP != 0,
        })
    };
    Ok(socket.list(NEW_LINK + LIST, &[0; LINK_HEADER_BYTES])?.iter().filter_map(parse).collect())
}

fn change_link(socket: &Socket, index: u32, flags: u32, attributes: &[u8]) -> Result<()> {
    let header = [0, index, flags, flags].map(u32::to_ne_bytes);
    socket.change(NEW_LINK, 0, &[header.as_flattened(), attributes].concat())
}

/// Brings an interface up, with this MTU.
pub fn bring_up(socket: &Socket, index: u32, mtu: u32) -> Result<()> {
    change_link(socket, index, UP, &attribute(LINK_MTU, &mtu.to_ne_bytes()))
}

fn rename(socket: &Socket, index: u32, name: &str) -> Result<()> {
    change_link(socket, index, 0, &attribute(LINK_NAME, &[name.as_bytes(), b"\0"].concat()))
}

impl Network {
    /// Reads the settings of the socket's namespace.
    pub fn read(socket: &Socket) -> Result<Self> {
        let mut links = links(socket)?;
        links.retain(|link| link.is_up && link.index != LOOPBACK);
        let mut entries = Vec::new();
        for kind in [Kind::Address, Kind::Route, Kind::Neighbour, Kind::Rule] {
            let mut bodies = socket.list(kind as u16 + LIST, &[0; 12][..kind.header_bytes()])?;
            bodies.retain(|body| kind.is_needed(body));
            if kind == Kind::Route {
                // A gateway must be reachable before a route can use it.
                bodies.sort_by_key(|body| {
                    let mut found = attributes(&body[kind.header_bytes()..]);
                    found.any(|(kind, _)| [ROUTE_GATEWAY, ROUTE_VIA].contains(&kind))
                });
            }
            entries.extend(bodies.into_iter().map(|body| (kind, body)));
        }
        Ok(Self { links, entries })
    }

    /// Whether a route spreads its traffic over several gateways, which [`Self::apply`] cannot copy.
    pub fn has_multipath_route(&self) -> bool {
        const MULTIPATH: u16 = 9;
        let mut routes = self.entries.iter().filter(|(kind, _)| *kind == Kind::Route);
        routes.any(|(kind, body)| find(&body[kind.header_bytes()..], MULTIPATH).is_some())
    }

    /// Applies the settings to a namespace whose interfaces are still called `eth0`, `eth1` and so
    /// on. An error comes with the step that has failed.
    pub fn apply(&self, socket: &Socket) -> core::result::Result<(), (String, Errno)> {
        let present = links(socket).map_err(|error| ("list the interfaces".into(), error))?;
        let failed = |link: &Link, error| (format!("set up the interface {}", link.name), error);
        let mut pairs = Vec::new();
        for (number, link) in self.links.iter().enumerate() {
            let name = format!("eth{number}");
            let own = present.iter().find(|own| own.name == name);
            let own = own.ok_or_else(|| failed(link, Errno::NODEV))?;
            // An interface gives up its name first, since another may be about to get that.
            if link.name != name {
                let interim = format!("renamed{number}");
                rename(socket, own.index, &interim).map_err(|error| failed(link, error))?;
            }
            pairs.push((link, own.index));
        }
        for &(link, index) in &pairs {
            let named = rename(socket, index, &link.name);
            named.and_then(|()| bring_up(socket, index, link.mtu)).map_err(|e| failed(link, e))?;
        }
        change_link(socket, LOOPBACK, UP, &[]).map_err(|error| ("bring lo up".into(), error))?;

        let map = |old| match old {
            LOOPBACK => Some(LOOPBACK),
            _ => pairs.iter().find(|(link, _)| link.index == old).map(|&(_, index)| index),
        };
        for (kind, body) in &self.entries {
            let Some(request) = kind.request(body, map) else { continue };
            let flags = if *kind == Kind::Route { CREATE } else { CREATE_ONLY };
            match socket.change(*kind as u16, flags, &request) {
                // The loopback has its usual addresses already.
                Ok(()) | Err(Errno::EXIST) => {}
                Err(error) => {
                    return Err((format!("copy a network entry of kind {kind:?}"), error));
                }
            }
        }
        Ok(())
    }
}
