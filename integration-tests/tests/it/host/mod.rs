//! `ebb host` with real guests.

mod cgroups;
mod reclaim;
mod service;
