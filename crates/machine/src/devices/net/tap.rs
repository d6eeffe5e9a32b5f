//! A tap as the device's link. It uses the same offload header as virtio-net, so checksums and
//! segmentation are left to whichever kernel handles the packet last.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{anyhow, ensure};
use ebb_virtio::{Buffers, MAX_BUFFERS};
use virtio_bindings::virtio_net::*;
use vm_memory::VolatileSlice;

use super::header::{self, Negotiated};
use super::link::{Link, Offer, Received, copy_from_guest};
use crate::devices::vectored::{Direction, transfer, transfer_slices};

const SEND_OFFLOADS: [u32; 3] = [VIRTIO_NET_F_CSUM, VIRTIO_NET_F_HOST_TSO4, VIRTIO_NET_F_HOST_TSO6];
/// Each receive offload feature, with the tap flag that enables it.
const RECEIVE_OFFLOADS: [(u32, u32); 3] = [
    (VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (VIRTIO_NET_F_GUEST_TSO4, libc::TUN_F_TSO4),
    (VIRTIO_NET_F_GUEST_TSO6, libc::TUN_F_TSO6),
];

pub struct TapLink {
    name: String,
    tap: Arc<OwnedFd>,
    /// Whether the guest has a receive buffer ready, and the tap had no packet for it. The tap is
    /// polled only then.
    awaits_packet: bool,
    /// Whether the tap device has been deleted on the host.
    is_gone: bool,
}

impl TapLink {
    pub fn new(name: &str, tap: OwnedFd) -> Self {
        Self { name: name.into(), tap: Arc::new(tap), awaits_packet: false, is_gone: false }
    }

    /// Sends a packet, with `head` in place of as many of its first bytes.
    pub fn send_with_head(&self, head: &mut [u8], packet: &Buffers<'_>) {
        let mut left_to_skip = head.len();
        let rest = packet.slices().filter_map(|slice| {
            let skipped = left_to_skip.min(slice.len());
            left_to_skip -= skipped;
            slice.offset(skipped).ok()
        });
        let slices = [VolatileSlice::from(head)].into_iter().chain(rest);
        let _ = transfer_slices(&*self.tap, Direction::FromGuest, slices, None);
    }
}

impl Link for TapLink {
    fn offer(&self) -> Offer {
        let receive_offloads = RECEIVE_OFFLOADS.map(|(feature, _)| feature);
        Offer {
            name: format!("net {}", self.name.escape_debug()),
            offloads: [SEND_OFFLOADS, receive_offloads].concat(),
            receive_queue_size: MAX_BUFFERS,
        }
    }

    fn activate(&mut self, negotiated: &Negotiated) {
        let accepted = RECEIVE_OFFLOADS.iter().filter(|(feature, _)| negotiated.has(*feature));
        // The tap rejects TSO without checksum offload, a combination that the specification
        // forbids too.
        let _ = set_offloads(&self.tap, accepted.map(|(_, flag)| flag).sum())
            .or_else(|_| set_offloads(&self.tap, 0));
    }

    fn send(&mut self, packet: &Buffers<'_>, _: Instant) {
        // A packet that the tap rejects is dropped, as on a real network.
        let _ = transfer(&*self.tap, Direction::FromGuest, packet, None);
    }

    fn poll(&mut self, _: Instant) -> bool {
        self.awaits_packet = false;
        !self.is_gone
    }

    fn receive(
        &mut self,
        mut guest_header: Buffers<'_>,
        frame: &Buffers<'_>,
        negotiated: &Negotiated,
    ) -> Received {
        // The tap silently truncates a packet that is too long. To detect that, the read gets one
        // spare byte after the guest's buffers: a packet that reaches it did not fit.
        let mut header = [0; header::BYTES];
        let mut spare = [0];
        let [head, tail] = [&mut header[..], &mut spare].map(VolatileSlice::from);
        let slices = [head].into_iter().chain(frame.slices().copied()).chain([tail]);
        match transfer_slices(&*self.tap, Direction::ToGuest, slices, None) {
            Ok(length) => {
                let mut ethernet = [0; header::ETHERNET_HEADER_BYTES];
                let is_whole = copy_from_guest(frame, &mut ethernet) == ethernet.len();
                let ether_type = is_whole.then(|| u16::from_be_bytes([ethernet[12], ethernet[13]]));
                let frame_bytes =
                    length.checked_sub(header::BYTES).filter(|&bytes| bytes <= frame.len());
                let header =
                    frame_bytes.and_then(|bytes| negotiated.header_for(header, bytes, ether_type));
                let Some(header) = header else { return Received::Dropped };
                guest_header.write(&header);
                Received::Packet(length)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.awaits_packet = true;
                Received::Nothing
            }
            Err(error) if error.raw_os_error() == Some(libc::EBADFD) => {
                tracing::warn!(
                    "the tap device {:?} has been deleted, and the guest has lost that network",
                    self.name
                );
                self.is_gone = true;
                Received::Nothing
            }
            Err(_) => Received::Failed,
        }
    }

    fn input(&self) -> Option<Arc<OwnedFd>> {
        self.awaits_packet.then(|| Arc::clone(&self.tap))
    }
}

/// The file through which the tap of this name is reached. The name of a macvtap is that file's path.
fn device_file(name: &str) -> &str {
    if name.starts_with("/dev/tap") { name } else { "/dev/net/tun" }
}

/// Attaches to a tap device. With `may_create`, a missing tap is created if this user has the
/// permission, and it lasts until its descriptor is closed.
pub fn attach(name: &str, may_create: bool) -> anyhow::Result<OwnedFd> {
    let create = format!("`ip tuntap add {} mode tap user $USER`", name.escape_debug());
    let c_name = CString::new(name).ok().filter(|_| (1..libc::IFNAMSIZ).contains(&name.len()));
    // As root, `TUNSETIFF` would create a missing tap that is down and unconfigured, so the name
    // is looked up first.
    // SAFETY: the name ends with a zero.
    let exists = |name: CString| unsafe { libc::if_nametoindex(name.as_ptr()) } != 0;
    let path = device_file(name);
    ensure!(
        c_name.is_some_and(|c_name| may_create || path == name || exists(c_name)),
        "there is no tap device {name:?}; make it with {create}, or see --network"
    );

    let tap = File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path);
    let tap = tap.map_err(|error| {
        let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
        let remedy = if is_denied { "; give this user read and write access to it" } else { "" };
        anyhow!("cannot open {}: {error}{remedy}", path.escape_debug())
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

    let header_bytes = libc::c_int::try_from(header::BYTES)?;
    // SAFETY: the request takes a pointer to an int.
    check(unsafe { libc::ioctl(tap.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const header_bytes) })?;
    let tap = tap.into();
    set_offloads(&tap, 0)?;
    Ok(tap)
}

/// Sets the offloads that the host may use in the packets that it sends to the guest.
fn set_offloads(tap: &OwnedFd, offloads: u32) -> io::Result<()> {
    // SAFETY: the request takes its flags by value.
    check(unsafe {
        libc::ioctl(tap.as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(offloads))
    })
}

fn check(result: libc::c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
