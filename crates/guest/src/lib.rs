//! The built-in guest's workloads, and the minimal runtime that they need.
//!
//! The kernel in `kernel/` runs them on a vCPU. Without KVM, the VMM runs them on one of its own
//! threads. Only the [`Platform`] differs between the two.

#![cfg_attr(not(test), no_std)]

mod arena;
mod spec;
mod system;
mod workloads;

pub use spec::{Kind, Spec, SpecError};
pub use system::{Failure, Pages, Platform, System};

/// The kernel command line parameter that carries the [`Spec`].
pub const COMMAND_LINE_KEY: &str = "ebb.workload=";
