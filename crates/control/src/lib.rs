//! A VM's configuration and life cycle, and the HTTP API over it. It knows nothing of the command line.
//!
//! A [`ConfigBuilder`] gathers settings into a [`Config`]. From that a VM goes through [`NotStarted`] to an
//! [`Instance`], whose [`Vm`] is running or paused. [`firecracker`] is the other way to an instance.

pub mod config;
mod confine;
mod devices;
pub mod firecracker;
pub mod http;
pub mod json;
mod launch;
mod parking;
mod protection;
mod routes;
pub mod server;
pub mod snapshot;
pub mod socket;
mod targets;
mod vm;

pub use config::{Config, ConfigBuilder};
pub use confine::has_landlock;
pub use launch::{Die, Instance, LaunchOptions, NotStarted};
pub use vm::Vm;
