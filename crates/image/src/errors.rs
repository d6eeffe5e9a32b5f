//! Errors that several parts of a conversion report.
//!
//! In a message, "it" is the archive, layer or entry that the caller names in the error's context.

use std::{fmt, io};

use anyhow::anyhow;
use ebb_units::Size;

/// Headers, sparse maps or unused data are over their limit.
pub const TOO_MUCH_OVERHEAD: &str = "it has too much that is not a file's data";
pub const TRUNCATED: &str = "it is cut short";
pub const MULTI_VOLUME: &str =
    "it is one volume of several; make the archive without --multi-volume";

/// A failure to write to the cache. It has a type of its own so that the message can blame the
/// cache, and not the source that was being read.
#[derive(Debug)]
pub struct CacheWriteError(pub io::Error);

impl fmt::Display for CacheWriteError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for CacheWriteError {}

/// Reports a failed read of an archive. The cause is shortened and escaped, to keep it to one line.
pub fn damaged(error: io::Error) -> anyhow::Error {
    let cause: String = error.to_string().chars().take(80).collect();
    anyhow!("it is damaged: {}", cause.escape_debug())
}

pub fn too_large(limit: Size) -> String {
    format!("it unpacks to more than the limit of {limit}; raise --image-limit if that is expected")
}
