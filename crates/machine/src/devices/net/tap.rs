//! The host's end of a network interface.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{anyhow, ensure};

/// Attaches to a tap device. With `may_create`, a missing tap is created if this user has the
/// permission, and it lasts until its descriptor is closed.
pub fn attach(name: &str, may_create: bool) -> anyhow::Result<OwnedFd> {
    let create = format!("`ip tuntap add {} mode tap user $USER`", name.escape_debug());
    let c_name = CString::new(name).ok().filter(|_| (1..libc::IFNAMSIZ).contains(&name.len()));
    // As root, `TUNSETIFF` would create a missing tap that is down and unconfigured, so the name
    // is looked up first.
    // SAFETY: the name ends with a zero.
    let exists = |name: CString| unsafe { libc::if_nametoindex(name.as_ptr()) } != 0;
    ensure!(
        c_name.is_some_and(|name| may_create || exists(name)),
        "there is no tap device {name:?}; make it with {create}"
    );

    let tap =
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open("/dev/net/tun");
    let tap = tap.map_err(|error| {
        anyhow!("cannot open /dev/net/tun: {error}; give this user read and write access to it")
    })?;

    // SAFETY: all zeros is a valid `ifreq`.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (slot, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *slot = byte.cast_signed();
    }
    request.ifr_ifru.ifru_flags =
        (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR).try_into()?;
    // SAFETY: the request takes a pointer to an `ifreq`.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETIFF, &raw mut request) }).map_err(
        |error| {
            let remedy = match error.raw_os_error() {
                Some(libc::EBUSY) => "another guest has it, so give each a tap of its own".into(),
                _ => format!("it must be a single-queue tap of this user's, as from {create}"),
            };
            anyhow!("cannot attach to {name:?}: {error}; {remedy}")
        },
    )?;

    let header_bytes = libc::c_int::try_from(super::header::BYTES)?;
    // SAFETY: the request takes a pointer to an int.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const header_bytes) })?;
    let tap = tap.into();
    set_offloads(&tap, 0)?;
    Ok(tap)
}

/// Sets the offloads that the host may use in the packets that it sends to the guest.
pub fn set_offloads(tap: &OwnedFd, offloads: u32) -> io::Result<()> {
    // SAFETY: the request takes its flags by value.
    check(unsafe {
        libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads))
    })
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
