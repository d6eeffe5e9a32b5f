//! The guest's network interfaces, its default route, and its connections as it ends.

use alloc::format;
use core::net::Ipv4Addr;

use ebb_init::Setup;
use linux_raw_sys::ioctl::{SIOCADDRT, SIOCSIFADDR, SIOCSIFFLAGS, SIOCSIFNETMASK};
use rustix::fd::OwnedFd;
use rustix::fs::stat;
use rustix::io::{Errno, Result};
use rustix::ioctl::{Opcode, Setter, ioctl};
use rustix::net::{AddressFamily, SocketType, socket};

use crate::failure::{Explain, Outcome};
use crate::{io, procfs};

const DRAIN_POLL_MS: u32 = 10;
const MAX_STALL_MS: u32 = 3000;
/// The host takes an init that is silent for 30 s to have stalled.
const MAX_DRAIN_MS: u32 = 20_000;

const IFF_UP: u16 = 0x1;
const IFF_MULTICAST: u16 = 0x1000;
/// `RTF_UP` and `RTF_GATEWAY`.
const ROUTE_FLAGS: u16 = 0x3;

/// The bytes of a `sockaddr_in`.
type SocketAddress = [u8; 16];

/// Linux's `ifreq`.
#[derive(Default)]
#[repr(C)]
struct InterfaceRequest {
    name: [u8; 16],
    value: [u8; 24],
}

/// Linux's `rtentry`.
#[repr(C)]
struct RouteEntry {
    padding: u64,
    destination: SocketAddress,
    gateway: SocketAddress,
    mask: SocketAddress,
    flags: u16,
    /// The metric, the device and further fields, for all of which zero selects the default.
    rest: [u8; 62],
}

/// Brings up every interface, and applies the addresses and the gateway.
pub fn configure(setup: &Setup) -> Outcome<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None).cannot("open a socket")?;
    let interfaces = (0..).map(|number| format!("eth{number}"));
    let present =
        interfaces.clone().take_while(|name| stat(format!("/sys/class/net/{name}")).is_ok());
    let present = present.map(|name| (name, IFF_UP | IFF_MULTICAST));
    for (name, flags) in present.chain([("lo".into(), IFF_UP)]) {
        set::<SIOCSIFFLAGS>(&socket, &name, &flags.to_ne_bytes())
            .cannot(&format!("bring {name} up"))?;
    }
    for (&(address, prefix), name) in setup.addresses.iter().zip(interfaces) {
        let mask = Ipv4Addr::from_bits(!u32::MAX.checked_shr(prefix.into()).unwrap_or(0));
        set::<SIOCSIFADDR>(&socket, &name, &socket_address(address))
            .and_then(|()| set::<SIOCSIFNETMASK>(&socket, &name, &socket_address(mask)))
            .cannot(&format!("give {name} the address {address}"))?;
    }
    let Some(gateway) = setup.gateway else { return Ok(()) };
    add_default_route(&socket, gateway)
        .cannot(&format!("route through {gateway}; give a --gateway in the network of an --ip"))
}

/// Waits until the connections that the job has closed have sent their last data, as they would
/// after the end of a container. This gives up on a peer that has stopped reading.
pub fn wait_for_unsent_data() {
    let mut least = u64::MAX;
    let mut stalled_ms = 0;
    for _ in 0..MAX_DRAIN_MS / DRAIN_POLL_MS {
        let unsent = unsent_bytes();
        stalled_ms = if unsent < least { 0 } else { stalled_ms + DRAIN_POLL_MS };
        least = least.min(unsent);
        if unsent == 0 || stalled_ms >= MAX_STALL_MS {
            return;
        }
        io::sleep_ms(DRAIN_POLL_MS);
    }
}

/// The bytes that TCP peers have yet to acknowledge, with one for each `FIN`.
fn unsent_bytes() -> u64 {
    if stat("/sys/class/net/eth0").is_err() {
        return 0;
    }
    let tables = procfs::text("self/net/tcp") + &procfs::text("self/net/tcp6");
    let send_queue = |line: &str| {
        let (bytes, _) = line.split_whitespace().nth(4)?.split_once(':')?;
        u64::from_str_radix(bytes, 16).ok()
    };
    tables.lines().filter_map(send_queue).sum()
}

fn socket_address(address: Ipv4Addr) -> SocketAddress {
    let mut bytes = [0; 16];
    bytes[..2].copy_from_slice(&AddressFamily::INET.as_raw().to_ne_bytes());
    bytes[4..8].copy_from_slice(&address.octets());
    bytes
}

/// Sets one property of an interface.
pub fn set<const REQUEST: Opcode>(socket: &OwnedFd, interface: &str, value: &[u8]) -> Result<()> {
    let mut request = InterfaceRequest::default();
    request.name[..interface.len()].copy_from_slice(interface.as_bytes());
    request.value[..value.len()].copy_from_slice(value);
    // SAFETY: each request that the init makes here reads one `ifreq`, and follows no pointer in it.
    unsafe { ioctl(socket, Setter::<REQUEST, _>::new(request)) }
}

fn add_default_route(socket: &OwnedFd, gateway: Ipv4Addr) -> Result<()> {
    let any = socket_address(Ipv4Addr::UNSPECIFIED);
    let route = RouteEntry {
        padding: 0,
        destination: any,
        gateway: socket_address(gateway),
        mask: any,
        flags: ROUTE_FLAGS,
        rest: [0; 62],
    };
    // SAFETY: the request reads one `rtentry`, whose only pointer is null here.
    match unsafe { ioctl(socket, Setter::<SIOCADDRT, _>::new(route)) } {
        // A clone may have the same route from the guest that was saved.
        Err(Errno::EXIST) => Ok(()),
        outcome => outcome,
    }
}
