//! Experiments with real guests that the tests and the benchmarks share. The tests assert on their
//! figures, and the benchmarks tabulate them at full size.

pub mod cold;
pub mod flood;
pub mod linux;
pub mod managed;
