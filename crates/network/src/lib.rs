//! The user-mode network: a guest's Ethernet frames on one side, and ordinary sockets of the host
//! on the other. It needs no privilege, and knows nothing of virtio or KVM.
//!
//! A [`Network`] has no thread. Its owner passes it the guest's frames, calls [`Network::poll`],
//! delivers the frames that it has queued, and sleeps on [`Network::events`] until
//! [`Network::next_poll`].
//!
//! The crate also has [`mmds`], which answers some frames of a guest that is on a tap.

#![forbid(unsafe_code)]

mod addresses;
mod context;
mod filter;
mod host;
pub mod mmds;
mod network;
mod outbox;
mod packets;
mod poller;
mod resolvers;
mod routes;
mod settings;
mod stack;
mod tcp;
mod udp;

pub use crate::addresses::{Flow, GATEWAY, GUEST, MTU, PREFIX};
pub use crate::host::{Host, Transport};
pub use crate::network::{MAX_FLOWS, Network};
pub use crate::outbox::{Frame, PartialChecksum};
pub use crate::settings::{Allow, Publish, Settings};

/// The system calls that an open [`Network`] makes, beyond those of every VMM. One that
/// [connects out](Settings::connects_out) also needs `socket`, for `AF_INET` and `AF_INET6`.
pub const SYSTEM_CALLS: &[libc::c_long] =
    &[libc::SYS_connect, libc::SYS_getsockopt, libc::SYS_setsockopt];
