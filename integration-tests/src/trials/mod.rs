//! Trials with real guests. Tests assert on their figures, and the benchmarks tabulate them at full size.

pub mod cold;
pub mod flood;
pub mod linux;
pub mod managed;
