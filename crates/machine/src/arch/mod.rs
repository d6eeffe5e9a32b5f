//! All that is specific to a CPU architecture.

mod x86_64;

pub use x86_64::*;
