//! Fuzzes the user-mode network.

/// Runs one input.
pub fn frames(_input: &[u8]) {}
