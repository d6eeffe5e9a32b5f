//! Guests that run ebb's init: making one from an image, and following a command in it.

mod flags;
pub mod image;
pub mod kernel;
mod life;
pub mod session;

pub use self::flags::{CommandFlags, ImageFlags, ImageLimit, NetworkFlags, pull_parser};
pub use self::life::{Job, JobFailure, supervise};
