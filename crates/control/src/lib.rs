//! A VM's configuration and life cycle, and the HTTP API over it. This crate knows nothing of the
//! command line.
//!
//! For `ebb run`, a [`ConfigBuilder`] gathers settings into a [`Config`]. [`NotStarted`] opens the
//! kernel or the snapshot, and boots it into an [`Instance`], whose [`Vm`] is running or paused.
//! For `ebb firecracker`, the [`firecracker`] module builds an instance from a client's requests.

mod clone;
pub mod config;
mod confine;
pub mod firecracker;
pub mod guest_log;
pub mod http;
pub mod init;
pub mod json;
mod launch;
mod leases;
mod placement;
pub mod record;
mod registration;
mod routes;
pub mod server;
pub mod socket;
pub mod template;
mod vm;

pub use clone::Overrides;
pub use config::{Config, ConfigBuilder, Origin};
pub use confine::{FatalSignalHandler, has_landlock};
pub use launch::{
    ConsoleOutput, Instance, LaunchOptions, NotStarted, Resolver, survive_file_size_limit,
};
pub use vm::{InitState, PRESS_PERIOD, Vm, fall_back_to_ctrl_alt_del};
