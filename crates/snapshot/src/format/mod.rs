//! The contents of a state file.
//!
//! These types exist only to be stored. The VMM converts its own types to and from them, so it can
//! rename or rearrange its own without breaking a snapshot that a user has kept.
//!
//! The types that this module exports are those of the present format, [`VERSION`]. Once a format
//! has been released, its types must not change. To store something else, add a module for the next
//! format and a migration to it, and add a state file of that format to `fuzz/seeds/snapshot`.

mod common;
mod device;
mod framing;
mod migrate;
mod v1;
mod v2;

pub use self::common::*;
pub use self::device::{DeviceId, DeviceState};
pub(crate) use self::framing::{MAX_STATE_BYTES, TRAILER_BYTES, unframe};
pub use self::framing::{VERSION, frame};
pub use self::v2::*;

/// Parses stored JSON. The error is one line, although it may quote text from the file.
fn parse<T: serde::de::DeserializeOwned>(json: &[u8]) -> anyhow::Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| anyhow::anyhow!(error.to_string().replace(char::is_control, " ")))
}
