//! A VM's configuration and life cycle, and the HTTP API over it. It knows nothing of the command line.
//!
//! A [`ConfigBuilder`] gathers settings into a [`Config`]. From that a VM goes through [`NotStarted`] to an
//! [`Instance`], whose [`Vm`] is running or paused.

pub mod config;
mod confine;
pub mod http;
pub mod json;
mod launch;
mod parking;
mod protection;
mod routes;
pub mod server;
pub mod socket;
mod targets;
mod vm;

pub use config::{Config, ConfigBuilder};
pub use confine::has_landlock;
pub use launch::{Instance, LaunchOptions, NotStarted};
pub use vm::Vm;
