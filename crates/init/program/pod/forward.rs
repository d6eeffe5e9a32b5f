//! Port forwarding: joining a connection from the host to one on the guest's loopback.

use alloc::{format, vec};
use core::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use ebb_init::{CHUNK_BYTES, Reply};
use rustix::fd::OwnedFd;
use rustix::io::{Result, ioctl_fionbio, read};
use rustix::net::{AddressFamily, Shutdown, SocketType, connect, shutdown, socket};

use crate::connection::Connection;
use crate::failure::{Explain, Outcome};
use crate::{io, process};

/// Relays until both directions have ended, with a process for each.
pub fn run(host: &mut Connection, port: u16) -> Outcome<()> {
    let dial = |family, address: SocketAddr| -> Result<OwnedFd> {
        let server = socket(family, SocketType::STREAM, None)?;
        connect(&server, &address).map(|()| server)
    };
    let server = dial(AddressFamily::INET, (Ipv4Addr::LOCALHOST, port).into())
        .or_else(|error| {
            dial(AddressFamily::INET6, (Ipv6Addr::LOCALHOST, port).into()).or(Err(error))
        })
        .cannot(&format!("connect to port {port} of the pod"))?;
    host.send(&Reply::Done);
    let Some((client, received)) = host.take_socket() else { return Ok(()) };
    ioctl_fionbio(&client, false).cannot("set up the connection")?;
    match process::fork().cannot("start a process")? {
        Some(_) => copy(&server, &client, &[]),
        None => copy(&client, &server, &received),
    }
    Ok(())
}

/// Sends `head`, and then all that `from` gives.
fn copy(from: &OwnedFd, to: &OwnedFd, head: &[u8]) {
    let mut buffer = vec![0; CHUNK_BYTES];
    let mut copy_all = || -> Result<()> {
        io::write_all(to, head)?;
        while let count @ 1.. = read(from, &mut buffer[..])? {
            io::write_all(to, &buffer[..count])?;
        }
        shutdown(to, Shutdown::Write)
    };
    if copy_all().is_err() {
        // This ends the other direction too.
        let _ = [from, to].map(|socket| shutdown(socket, Shutdown::Both));
    }
}
