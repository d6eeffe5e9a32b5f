//! The reclaim policy: observations in, actions out. It has no I/O and no clock of its own.
//!
//! Each guest has a [`Controller`], which looks for its working set. [`share`] divides a tight budget
//! between them. Every constant is in `tuning.rs`. Amounts are in bytes, and a time is the time since
//! any fixed moment.

#![forbid(unsafe_code)]

mod controller;
mod cooldown;
mod observation;
mod offload;
mod plan;
mod share;
mod signs;
mod trim;
mod tuning;

pub use controller::Controller;
pub use observation::{Balloon, Faults, Observation, Surroundings, Swap};
pub use plan::{Action, Decision, Plan, Reason};
pub use share::{Claim, Habit, Shares, share};
pub use tuning::LEASE_TIME;
