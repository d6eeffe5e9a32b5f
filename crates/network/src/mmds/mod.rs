//! MMDS, Firecracker's metadata service: an HTTP server that a guest reaches at a link-local address,
//! and that serves the JSON which the host has put in a [`Store`].
//!
//! The owner of a [`Server`] gives it each frame that it [claims](Server::claims), and must send no
//! such frame anywhere else.

mod connection;
mod responder;
mod server;
mod store;
mod token;

use std::net::Ipv4Addr;

pub use self::responder::{Answer, MAX_REQUEST_BYTES, Responder};
pub use self::server::{JUDGED_BYTES, MAX_CONNECTIONS, Server};
pub use self::store::{Store, StoreError};

/// The server's address, unless another is configured.
pub const DEFAULT_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);

/// Where the server is, and how it answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The server's address.
    pub address: Ipv4Addr,
    /// Whether a `GET` needs a session token, as it does in version 2.
    pub requires_token: bool,
    /// Whether replies are in EC2's text format even if the guest asks for JSON.
    pub is_always_text: bool,
}

impl Settings {
    /// Refuses an address that is not link-local, or that RFC 3927 reserves.
    pub fn check(&self) -> Result<(), String> {
        match self.address.octets() {
            [169, 254, 1..=254, _] => Ok(()),
            _ => Err(format!(
                "MMDS cannot have the address {}; give one from 169.254.1.0 to 169.254.254.255",
                self.address
            )),
        }
    }
}
