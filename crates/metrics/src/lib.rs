//! Every metric's name, help and labels, and the plain values that they are made from.

#![forbid(unsafe_code)]

mod discards;
mod encoder;
mod guest;

pub use discards::{Discards, Method, Skip, Source};
pub use guest::{GuestFigures, GuestSample, Residency};

/// The media type of [`encode`]'s output.
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The metrics of some guests, as OpenMetrics text.
pub fn encode(guests: Vec<GuestSample>) -> String {
    encoder::to_text(guest::Guests(guests))
}
