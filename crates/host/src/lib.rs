//! The host service: finds guests, reads the kernel's signals, and carries the policy out.
//!
//! The service reaches the outside through traits: [`Discovery`] finds guests, [`Vmm`] talks to one, and
//! [`Kernel`] measures them. One loop measures the guests and runs the policy. Each guest has a task that talks to
//! its VMM, so one that hangs delays no other.

mod activity;
mod adapter;
mod budget;
mod charge;
mod ebb;
mod guest;
mod history;
mod kernel;
mod leases;
mod linux;
mod managed;
mod notices;
mod oom;
mod parent;
mod report;
mod savings;
mod service;
mod shared;
mod warnings;
mod watcher;

pub use adapter::{Discovery, Setting, Vmm};
pub use budget::Budget;
pub use charge::{Charges, Pool, Usage};
pub use kernel::{Freed, HostMemory, Kernel, Measurement, Process};
pub use linux::{host_gaps, pool, swap, usage_of};
pub use managed::{ManagedGuest, Manager, Rules, Source};
pub use notices::Gap;
pub use savings::savings;
pub use service::{Options, Service};
