//! Reclaim: what to take from which guest, and how to take it. `docs/policy.md` explains it.
//!
//! The [`Policy`] has no I/O and no clock of its own. It meets the host's need from the cheapest of
//! the guests' offers. The [`mechanisms`] carry its orders out, in ebb's VMM for its own guest and
//! in the service for any other.
//!
//! The policy's constants are in `tuning`. Amounts are in bytes, and a time is the time since any
//! fixed moment.

#![forbid(unsafe_code)]

mod decision;
pub mod mechanisms;
mod observation;
mod policy;
mod tuning;

pub use decision::{Action, Decision, Leases, Reason};
pub use observation::{Balloon, Faults, HostState, Observation, Swap};
pub use policy::{Account, Activity, Estimate, Need, Offer, Outcome, Policy, Settings, Task};
pub use tuning::{ACTIVE_CPU, LEASE_TIME, RESERVE_DIVISOR, SETTLE_TIME, SLEEP_TIME};
