//! The built-in guest's workloads, and the little system that they run on.
//!
//! The kernel in `kernel/` runs them on a virtual CPU. Where there is no KVM, the monitor runs them on
//! a thread of its own. [`Platform`] is all that differs.

#![cfg_attr(not(test), no_std)]

mod arena;
mod spec;
mod system;
mod workloads;

pub use spec::{Kind, Spec, SpecError};
pub use system::{Failure, Pages, Platform, System};

/// The word on the kernel command line that carries the [`Spec`].
pub const COMMAND_LINE_KEY: &str = "ebb.workload=";
