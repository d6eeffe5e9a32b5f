//! Turns the figures of the other crates into Prometheus series. Every metric's name, help and
//! labels are here.

#![forbid(unsafe_code)]

mod encoder;
mod guest;
mod host;

use ebb_api::{HostReport, Status};

pub use crate::encoder::Format;

/// The metrics of one guest.
pub fn encode_guest(guest: Status, format: Format) -> String {
    format.encode(guest::Guest(guest))
}

/// The metrics of a host, and of all its guests.
pub fn encode_host(host: HostReport, format: Format) -> String {
    format.encode(host::Host(host))
}
