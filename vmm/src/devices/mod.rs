//! The devices beside the balloon.

mod console;
mod spool;

pub use console::Console;
