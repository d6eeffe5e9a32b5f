//! The virtio-balloon device: inflation, deflation, statistics and free page reporting.
//!
//! The device reads the guest's requests and hands them to a [`Discarder`](ebb_memory::Discarder),
//! which decides what happens to the memory. This crate does not depend on KVM or on a particular
//! transport.

#![forbid(unsafe_code)]

mod control;
mod device;
mod frames;
mod protocol;
mod statistics;

pub use control::Control;
pub use device::{Balloon, BalloonState, OfferedFeatures};
pub use protocol::feature;
