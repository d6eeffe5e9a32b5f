//! The cgroup v2 files that ebb reads and writes.

#![forbid(unsafe_code)]

mod cgroup;
mod own;
pub mod parse;
mod protection;

pub use cgroup::{Cgroup, NotFound, ROOT, Swapping};
pub use own::{Error, Own};
pub use protection::Protection;
