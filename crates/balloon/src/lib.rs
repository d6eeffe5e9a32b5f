//! The virtio-balloon device: inflation, deflation, statistics and free page reporting.
//!
//! It reads what the guest sends and hands it to a [`Discarder`](ebb_memory::Discarder), which decides
//! what happens to the memory. It knows nothing of KVM or of a transport.

#![forbid(unsafe_code)]

mod control;
mod device;
mod frames;
mod protocol;
mod statistics;

pub use control::Control;
pub use device::{Balloon, BalloonState, Offer};
pub use protocol::feature;
