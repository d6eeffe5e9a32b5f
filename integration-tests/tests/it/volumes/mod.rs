//! Volumes, as Linux guests see them. The requests that no Linux kernel sends are tested in the
//! `share` crate.

mod cost;
mod jobs;
