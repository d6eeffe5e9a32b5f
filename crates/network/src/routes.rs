//! Asks the host's kernel, over netlink, where an address leads.

use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The offsets of `nlmsg_type` and of what follows `nlmsghdr`, and that of `rtm_type` in a route.
const MESSAGE_TYPE: usize = 4;
const BODY: usize = 16;
const ROUTE_TYPE: usize = BODY + 7;

/// A socket for route lookups. They follow the host's addresses as those come and go.
pub struct Routes(OwnedFd);

impl Routes {
    pub fn open() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        // The default protocol is `NETLINK_ROUTE`.
        Ok(Self(net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?))
    }

    /// Whether the route to `address` leads to one other machine. Having no route is an error.
    pub fn is_remote(&self, address: Ipv4Addr) -> io::Result<bool> {
        const IPV4: u8 = 2;
        const REQUEST: u16 = 1;
        let request = [
            // `nlmsghdr` has the length, the type, the flags, and two numbers that may be 0.
            &36u32.to_ne_bytes()[..],
            &libc::RTM_GETROUTE.to_ne_bytes(),
            &REQUEST.to_ne_bytes(),
            &[0; 8],
            // `rtmsg` starts with the family and the length of the destination's prefix.
            &[IPV4, 32],
            &[0; 10],
            // The one attribute has its length, its type and the destination.
            &8u16.to_ne_bytes(),
            &libc::RTA_DST.to_ne_bytes(),
            &address.octets(),
        ];
        // The kernel queues its single reply before `send` returns. Only the start of it is needed.
        net::send(&self.0, &request.concat(), SendFlags::empty())?;
        let mut reply = [0; ROUTE_TYPE + 1];
        net::recv(&self.0, &mut reply, RecvFlags::empty())?;
        if !reply[MESSAGE_TYPE..].starts_with(&libc::RTM_NEWROUTE.to_ne_bytes()) {
            return Err(io::ErrorKind::NetworkUnreachable.into());
        }
        Ok(reply[ROUTE_TYPE] == libc::RTN_UNICAST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn loopback_addresses_are_the_hosts_own() {
        let routes = Routes::open().unwrap();
        for last in 1..4 {
            assert!(!routes.is_remote(Ipv4Addr::new(127, 0, 0, last)).unwrap());
        }
    }
}
