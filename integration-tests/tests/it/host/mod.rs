//! `ebb host` with real guests.

mod cgroups;
mod kernels;
mod oom;
mod parking;
mod reclaim;
mod service;
