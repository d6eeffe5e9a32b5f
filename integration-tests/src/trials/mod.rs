//! `ebb host` with real guests in the lab host. Tests assert on these figures, and the benchmarks
//! tabulate them at full size.

pub mod cold;
pub mod linux;
