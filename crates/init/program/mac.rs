//! Giving a clone's interfaces MAC addresses of their own.

use alloc::format;
use alloc::string::String;

use linux_raw_sys::ioctl::{SIOCDIFADDR, SIOCSIFHWADDR};
use rustix::ioctl::{Setter, ioctl};
use rustix::net::{AddressFamily, SocketType, socket};

use crate::failure::{Explain, Outcome};
use crate::{io, network, procfs};

const ARPHRD_ETHER: u16 = 1;

/// Linux's `in6_ifreq`.
#[repr(C)]
struct Ipv6Request {
    address: [u8; 16],
    prefix: u32,
    interface: u32,
}

/// Gives each interface its MAC address. That also empties the interface's neighbour tables, even
/// if the address stays the same.
pub fn set_all(macs: &[[u8; 6]]) -> Outcome<()> {
    for (number, mac) in macs.iter().enumerate() {
        let name = format!("eth{number}");
        let text = io::read_text(&format!("/sys/class/net/{name}/address"));
        // The job may have renamed the interface, or moved it to a namespace of its own.
        let Ok(old) = u64::from_str_radix(&text.trim_end().replace(':', ""), 16) else { continue };
        let [_, _, old @ ..] = old.to_be_bytes();
        let set = || {
            let address = [&ARPHRD_ETHER.to_ne_bytes()[..], mac].concat();
            socket(AddressFamily::INET, SocketType::DGRAM, None)
                .and_then(|socket| network::set::<SIOCSIFHWADDR>(&socket, &name, &address))
                .cannot(&format!("give {name} its MAC address"))
        };
        if old == *mac {
            set()?;
            continue;
        }
        remove_ipv6_addresses_made_from(old, &name);
        // Peers that knew the saved guest would otherwise keep sending to its MAC address.
        let setting = |family, key| format!("/proc/sys/net/{family}/conf/{name}/{key}");
        while_on(setting("ipv4", "arp_notify"), || while_on(setting("ipv6", "ndisc_notify"), set))?;
        // Linux makes a link-local address whenever this setting goes back to 0.
        while_on(setting("ipv6", "addr_gen_mode"), || ());
    }
    Ok(())
}

/// Runs `action` with a setting at 1, if that exists and is at 0.
fn while_on<T>(setting: String, action: impl FnOnce() -> T) -> T {
    let is_changed = io::read_text(&setting) == "0\n" && io::write_file(&setting, b"1").is_ok();
    let outcome = action();
    if is_changed {
        let _ = io::write_file(&setting, b"0");
    }
    outcome
}

/// Removes the addresses that end in the EUI-64 of `mac`, which every clone would have.
fn remove_ipv6_addresses_made_from([a, b, c, d, e, f]: [u8; 6], interface: &str) {
    let Ok(socket) = socket(AddressFamily::INET6, SocketType::DGRAM, None) else { return };
    let parse = |line: &str| {
        let mut numbers = line.split_whitespace().map(|text| u128::from_str_radix(text, 16).ok());
        Some(Ipv6Request {
            address: numbers.next()??.to_be_bytes(),
            interface: numbers.next()??.try_into().ok()?,
            prefix: numbers.next()??.try_into().ok()?,
        })
    };
    let table = procfs::text("self/net/if_inet6");
    let own = table.lines().filter(|line| line.ends_with(interface)).filter_map(parse);
    for request in own.filter(|one| one.address.ends_with(&[a ^ 2, b, c, 0xff, 0xfe, d, e, f])) {
        // SAFETY: on an IPv6 socket the request reads one `in6_ifreq`, which has no pointer.
        let _ = unsafe { ioctl(&socket, Setter::<SIOCDIFADDR, _>::new(request)) };
    }
}
