//! A VM's configuration and life cycle, and the HTTP API over it. It knows nothing of the command line.
//!
//! A [`ConfigBuilder`] gathers settings into a [`Config`]. From that a VM goes through [`NotStarted`] to an
//! [`Instance`], whose [`Vm`] is running or paused. [`firecracker`] is the other way to an instance.

pub mod config;
mod confine;
pub mod console_log;
mod devices;
mod ending;
pub mod firecracker;
pub mod http;
pub mod init;
pub mod json;
mod launch;
mod leases;
mod reclaim;
mod routes;
pub mod server;
pub mod shutdown;
pub mod snapshot;
pub mod socket;
mod vm;

pub use config::{Config, ConfigBuilder};
pub use confine::has_landlock;
pub use launch::{
    ConsoleOutput, Die, Instance, LaunchOptions, NotStarted, survive_file_size_limit,
};
pub use vm::Vm;
