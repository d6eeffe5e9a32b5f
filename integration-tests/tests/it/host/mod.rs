//! `ebb host` with real guests.

mod cgroups;
mod idle_guests;
mod kernels;
mod oom;
mod parking;
mod reclaim;
mod service;
