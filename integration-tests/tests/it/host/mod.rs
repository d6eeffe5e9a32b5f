//! `ebb host` with real guests.

mod cgroups;
mod kernels;
mod reclaim;
mod service;
