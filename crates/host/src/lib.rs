//! The host service: finds guests, reads the kernel's signals, and carries the policy out.
//!
//! The service reaches the outside through traits: [`Discovery`] finds guests, [`Vmm`] talks to one, and
//! [`Kernel`] measures them. Each guest has a task of its own, so one that hangs delays no other.

mod adapter;
mod budget;
mod charge;
mod ebb;
mod guest;
mod history;
mod kernel;
mod linux;
mod managed;
mod notices;
mod oom;
mod parent;
mod protection;
mod savings;
mod service;
mod shared;
mod trim;
mod warnings;
mod watcher;

pub use adapter::{Discovery, FETCH_LIMIT_TIME, Vmm};
pub use budget::Budget;
pub use charge::{Charges, Pool, Usage};
pub use kernel::{HostMemory, Kernel, Measurement, Process};
pub use linux::{host_gaps, pool, swap, usage_of};
pub use managed::{ManagedGuest, Manager, Rules, Source};
pub use notices::Gap;
pub use savings::savings;
pub use service::{Options, Service};
pub use trim::trim;
