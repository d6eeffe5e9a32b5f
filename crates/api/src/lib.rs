//! The control API's types, its socket paths, and a client. `docs/openapi.json` describes the routes.

#![forbid(unsafe_code)]

mod client;
pub mod firecracker;
mod name;
mod overview;
mod report;
mod runtime;
pub mod socket;
mod trim;
mod types;

pub use client::{Client, ClientError, ServiceState};
pub use name::Name;
pub use overview::{GuestOverview, LastDecision, Overview};
pub use report::{GuestReport, HostReport};
pub use runtime::RuntimeDir;
pub use types::*;
