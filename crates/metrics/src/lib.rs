//! Every metric's name, help and labels, and the plain values that they are made from.

#![forbid(unsafe_code)]

mod discards;
mod encoder;
mod guest;
mod host;

pub use discards::{Discards, Method, Skip, Source};
pub use encoder::Format;
pub use guest::{GuestFigures, GuestSample, Residency};
pub use host::{HostSample, PolicySample};

/// The metrics of some guests.
pub fn encode(guests: Vec<GuestSample>, format: Format) -> String {
    format.encode(guest::Guests(guests))
}

/// The metrics of a host, and of all its guests.
pub fn encode_host(host: HostSample, format: Format) -> String {
    format.encode(host)
}
