//! The cgroup v2 files that ebb reads and writes.

#![forbid(unsafe_code)]

mod assigned;
mod bounds;
mod cgroup;
mod own;
pub mod parse;
mod placement;
mod scope;
mod systemd;

pub use assigned::Assigned;
pub use bounds::{Bounds, whole_pages};
pub use cgroup::{Cgroup, NotFound, ROOT, Swapping};
pub use own::{Error, Own};
pub use placement::{Obstacle, Placed, Placement};
