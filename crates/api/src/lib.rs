//! The control API's types, its socket paths, and a client. `docs/openapi.json` describes the
//! routes.

#![forbid(unsafe_code)]

mod client;
mod explanation;
pub mod firecracker;
pub mod http;
mod managed;
mod name;
mod overview;
pub mod registration;
mod report;
mod runtime;
pub mod socket;
mod trim;
mod types;

pub use client::{
    Client, ClientError, ENDING_PROTOCOL, EndingWatch, SNAPSHOT_PROTOCOL, ServiceState,
    VSOCK_PROTOCOL,
};
pub use ebb_reclaim::mechanisms::{Ended, Holder, Moved, Order};
pub use explanation::{Explanation, Granted, HostNeed, PastDecision, PricedOffer};
pub use managed::{Managed, Missing, VmmKind};
pub use name::Name;
pub use overview::{Charge, GuestOverview, LastDecision, Overview};
pub use report::{GuestReport, HostReport};
pub use runtime::{RuntimeDir, USERS_SOCKET};
pub use types::*;
