//! The vsock socket on which the host connects to the init.

use rustix::fd::OwnedFd;
use rustix::io::Result;
use rustix::net::{
    AddressFamily, SocketAddrAny, SocketFlags, SocketType, acceptfrom_with, bind, socket_with,
};

const HOST_CID: u32 = 2;
const ANY_CID: u32 = u32::MAX;
const BACKLOG: i32 = 128;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const ADDRESS_BYTES: u32 = 16;

/// Linux's `sockaddr_vm`, which rustix does not have.
#[repr(C)]
struct Address {
    family: u16,
    reserved: u16,
    port: u32,
    cid: u32,
    flags: u32,
}

const _: () = assert!(size_of::<Address>() == ADDRESS_BYTES as usize);

pub fn listen() -> Result<OwnedFd> {
    let socket = socket_with(AddressFamily::VSOCK, SocketType::STREAM, FLAGS, None)?;
    let family = AddressFamily::VSOCK.as_raw();
    let address = Address { family, reserved: 0, port: ebb_init::PORT, cid: ANY_CID, flags: 0 };
    // SAFETY: the pointer leads to a whole socket address of that length.
    let address = unsafe { SocketAddrAny::read((&raw const address).cast(), ADDRESS_BYTES) };
    bind(&socket, &address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    Ok(socket)
}

/// Accepts a connection from the host. One from inside the guest is closed, since it would let any
/// of the guest's users run commands as root.
pub fn accept(listener: &OwnedFd) -> Option<OwnedFd> {
    let (socket, peer) = acceptfrom_with(listener, FLAGS).ok()?;
    let peer = peer.filter(|peer| peer.addr_len() >= ADDRESS_BYTES)?;
    // SAFETY: the kernel has filled in that many bytes, and any bytes are a valid `Address`.
    let peer = unsafe { peer.as_ptr().cast::<Address>().read_unaligned() };
    (peer.cid == HOST_CID).then_some(socket)
}
