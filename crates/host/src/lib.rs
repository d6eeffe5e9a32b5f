//! The host service: finds guests, reads the kernel's signals, and carries the policy out.
//!
//! Each guest has a task of its own, so one that hangs delays no other. [`Service::tick`] only reads
//! figures that the kernel gives without waiting, and divides the budget.

mod budget;
mod carry_out;
mod discovery;
mod kernel;
mod notices;
mod parent;
mod protection;
mod record;
mod service;
mod signals;
mod swap;
mod watcher;

pub use budget::Budget;
pub use notices::{Gap, host_gaps};
pub use service::{Options, Service};
pub use swap::swap;
