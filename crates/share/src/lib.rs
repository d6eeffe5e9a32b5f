//! The FUSE server that shares the host's folders and files with a guest. The machine's virtio-fs
//! device carries the requests to [`Server::handle`].
//!
//! One server has all of a guest's [`Volumes`]. Its root is a folder of its own making, whose
//! entries `0`, `1` and so on are the volumes.
//!
//! The guest is not trusted. The server follows no symbolic link, reaches every file from its
//! volume's root, and keeps each of its tables within the [`limits`].

mod access;
mod guest_cache;
mod handles;
mod host;
pub mod limits;
mod locks;
mod message;
mod nodes;
mod owners;
mod page_cache;
pub mod protocol;
mod server;
mod volumes;
mod waits;

pub use host::{FCNTLS, SYSTEM_CALLS};
pub use server::{Outcome, Server, shows_activity};
pub use volumes::{Volume, Volumes};
pub use waits::{LockWaits, Ticket};
