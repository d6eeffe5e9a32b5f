//! The types that formats 1 and 2 store in the same way. None of them may change.

#![expect(missing_docs, reason = "each field is documented on the VMM's type of the same name")]

mod config;
mod virtio;
mod x86_64;

pub use self::config::*;
pub use self::virtio::*;
pub use self::x86_64::*;
