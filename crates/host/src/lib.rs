//! The host service: finds guests, reads the kernel's signals, and carries the policy out.
//!
//! The service reaches the outside through traits: [`Discovery`] finds guests, [`Vmm`] talks to one
//! guest's VMM, and [`Kernel`] measures the host and each VMM's process.
//!
//! One loop measures all the guests and runs the policy. Each guest has a task of its own that
//! talks to its VMM, so a VMM that hangs delays no other guest. A decision goes this way:
//!
//! | Step | Where |
//! |---|---|
//! | measure | `Service::tick` calls `State::measure`, which calls `Guest::sample` |
//! | decide | `Service::run_policy` gives each `Guest::observation` to the policy |
//! | hand out | `Service::dispatch` puts orders and requested leases in each guest's `Mailbox` |
//! | carry out | `guest_task::run` passes them to `GuestTask::carry_out` and `leases::renew` |
//! | reach the VMM | those call [`Vmm`], which `ebb` and `managed` implement, or [`Process`] |

mod activity;
mod adapter;
mod budget;
mod charge;
mod decision_log;
mod ebb;
mod gaps;
mod guest;
mod guest_task;
mod kernel;
mod leases;
mod linux;
mod managed;
mod oom;
mod parent;
mod report;
mod savings;
mod service;
mod shared;
mod timing;
mod warnings;

pub use adapter::{Discovery, Setting, Vmm};
pub use budget::Budget;
pub use charge::{Charges, Pool, Usage};
pub use gaps::Gap;
pub use kernel::{Freed, HostMemory, Kernel, Measurement, Process};
pub use linux::{host_gaps, pool, swap, usage_of};
pub use managed::{ManagedGuest, Manager, RegisteredGuest, Rules, Source, UserLimit, UserLimits};
pub use savings::savings;
pub use service::{Options, Service};
