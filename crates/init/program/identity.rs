//! The guest's name, clock and network.

use alloc::format;
use alloc::string::String;
use core::net::Ipv4Addr;

use ebb_init::Setup;
use linux_raw_sys::ioctl::{SIOCADDRT, SIOCSIFADDR, SIOCSIFFLAGS, SIOCSIFNETMASK};
use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags, fstat, ftruncate, mkdir, open, stat, unlink};
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketType, socket};
use rustix::time::{ClockId, Timespec, clock_settime};

use crate::failure::{Explain, Outcome};
use crate::system;

/// `IFF_UP` and `IFF_MULTICAST`.
const INTERFACE_FLAGS: u16 = 0x1001;
/// `RTF_UP` and `RTF_GATEWAY`.
const ROUTE_FLAGS: u16 = 0x3;

pub fn apply(setup: &Setup) -> Outcome<()> {
    let Setup { hostname, time, nameservers, .. } = setup;
    rustix::system::sethostname(hostname.as_bytes()).cannot("set the host name")?;
    if let Some(time) = time {
        let time =
            Timespec { tv_sec: time.as_secs().cast_signed(), tv_nsec: time.subsec_nanos().into() };
        clock_settime(ClockId::Realtime, time).cannot("set the clock")?;
    }
    // A clone is slow to run code for the first time, so it does only what it must.
    let is_clone = setup.defaults.is_none();
    if !is_clone || !setup.addresses.is_empty() {
        configure_network(setup)?;
    }
    let name = format!("{hostname}\n");
    let host = format!("127.0.1.1 {hostname}\n");
    if !is_clone || update_names(&name, &host).is_err() {
        replace("/etc/hostname", &name)?;
        replace("/etc/hosts", &(hosts() + &host))?;
    }
    let servers: String =
        nameservers.iter().map(|server| format!("nameserver {server}\n")).collect();
    if servers.is_empty() { Ok(()) } else { replace("/etc/resolv.conf", &servers) }
}

/// An image may have a dangling link there.
fn replace(path: &str, contents: &str) -> Outcome<()> {
    let _ = (mkdir("/etc", Mode::from(0o755)), unlink(path));
    system::write_file(path, contents.as_bytes()).cannot(&format!("write {path}"))
}

/// The image's `/etc/hosts`, with `localhost` in it.
fn hosts() -> String {
    let old = system::read_file("/etc/hosts").unwrap_or_default();
    let old = String::from_utf8_lossy(&old);
    let local = if old.contains("localhost") { "" } else { "127.0.0.1 localhost\n::1 localhost\n" };
    local.lines().chain(old.lines()).map(|line| format!("{line}\n")).collect()
}

/// Changes both files in place, which needs no request to the disk.
fn update_names(name: &str, host: &str) -> Result<()> {
    let open = |path, flags| open(path, flags | OFlags::WRONLY | OFlags::NONBLOCK, Mode::empty());
    system::write_all(open("/etc/hosts", OFlags::APPEND)?, host.as_bytes())?;
    let file = open("/etc/hostname", OFlags::empty())?;
    system::write_all(&file, name.as_bytes())?;
    if fstat(&file)?.st_size.cast_unsigned() > name.len() as u64 {
        ftruncate(&file, name.len() as u64)
    } else {
        Ok(())
    }
}

fn configure_network(setup: &Setup) -> Outcome<()> {
    let socket = socket(AddressFamily::INET, SocketType::DGRAM, None).cannot("open a socket")?;
    let interfaces = (0..).map(|number| format!("eth{number}"));
    let present =
        interfaces.clone().take_while(|name| stat(format!("/sys/class/net/{name}")).is_ok());
    for name in present.chain(["lo".into()]) {
        set(&socket, &name, SIOCSIFFLAGS, &INTERFACE_FLAGS.to_ne_bytes())
            .cannot(&format!("bring {name} up"))?;
    }
    for (&(address, prefix), name) in setup.addresses.iter().zip(interfaces) {
        let mask = Ipv4Addr::from_bits(!u32::MAX.checked_shr(prefix.into()).unwrap_or(0));
        let set = |request, address| set(&socket, &name, request, &socket_address(address));
        set(SIOCSIFADDR, address)
            .and_then(|()| set(SIOCSIFNETMASK, mask))
            .cannot(&format!("give {name} the address {address}"))?;
    }
    let Some(gateway) = setup.gateway else { return Ok(()) };
    add_default_route(&socket, gateway)
        .cannot(&format!("route through {gateway}; give a --gateway in the network of an --ip"))
}

/// Linux's `sockaddr_in`.
fn socket_address(address: Ipv4Addr) -> [u8; 16] {
    let mut bytes = [0; 16];
    bytes[..2].copy_from_slice(&AddressFamily::INET.as_raw().to_ne_bytes());
    bytes[4..8].copy_from_slice(&address.octets());
    bytes
}

fn set(socket: &OwnedFd, interface: &str, request: u32, value: &[u8]) -> Result<()> {
    let mut ifreq = [0; 40];
    ifreq[..interface.len()].copy_from_slice(interface.as_bytes());
    ifreq[16..][..value.len()].copy_from_slice(value);
    // SAFETY: each request that is used here takes an `ifreq`, which is a name and then a plain value.
    unsafe { system::ioctl(socket, request, ifreq) }
}

fn add_default_route(socket: &OwnedFd, gateway: Ipv4Addr) -> Result<()> {
    let any = socket_address(Ipv4Addr::UNSPECIFIED);
    let mut rtentry = [0; 120];
    // The destination, the gateway and the mask.
    rtentry[8..56].copy_from_slice([any, socket_address(gateway), any].as_flattened());
    rtentry[56..58].copy_from_slice(&ROUTE_FLAGS.to_ne_bytes());
    // SAFETY: the request takes an `rtentry`, whose one pointer is null here.
    match unsafe { system::ioctl(socket, SIOCADDRT, rtentry) } {
        // A clone may have its parent's.
        Err(Errno::EXIST) => Ok(()),
        outcome => outcome,
    }
}
