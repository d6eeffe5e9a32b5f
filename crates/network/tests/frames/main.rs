//! Drives a network with a guest's frames.

mod filter;
mod guest;
mod host;
mod mmds;
mod tcp;
mod udp;
