//! The reclaim policy: observations in, plans out. It has no I/O and no clock of its own.
//!
//! Each guest has a [`Controller`], which runs seven small state machines. `docs/host.md` draws them.
//!
//! | Module | Decides |
//! |---|---|
//! | `health` | whether reclaim has harmed the guest |
//! | `lazy` | when lazily freed memory is dropped |
//! | `trim` | when the balloon pushes out the page cache |
//! | `offload` | how much cold memory goes to swap |
//! | `park` | when a sleeping guest goes to swap whole |
//! | `ceiling` | when the guest's share of a tight budget is enforced |
//! | `sleep` | whether the guest has been idle long enough to be trimmed, parked and lose weight |
//!
//! [`share`] divides a tight budget between the guests. Every constant is in `tuning`. Amounts are in bytes, and
//! a time is the time since any fixed moment.

#![forbid(unsafe_code)]

mod ceiling;
mod controller;
mod cooldown;
mod evidence;
mod health;
mod inflation;
mod lazy;
mod observation;
mod offload;
mod oom;
mod pace;
mod park;
mod plan;
mod refill;
mod share;
mod signals;
mod sleep;
mod trim;
mod tuning;
mod unevictable;

pub use controller::{Controller, Estimate};
pub use evidence::{Evidence, Measure, Unit};
pub use inflation::{ManualStep, ManualTrim};
pub use observation::{Balloon, Faults, HostState, Observation, Paging, Swap};
pub use oom::{Standing, oom_scores};
pub use plan::{Action, Amount, Decision, FetchLimit, Plan, Reason};
pub use share::{Activity, Claim, Shares, share};
pub use tuning::{LEASE_TIME, WAKING_CPU};
