//! Fuzzes the file server of volumes.

/// Runs one input.
pub fn fuse(_input: &[u8]) {}
