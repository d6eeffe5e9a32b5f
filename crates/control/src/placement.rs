//! Giving a VMM a cgroup of its own.

use std::path::Path;

use ebb_api::Name;
use ebb_cgroup::{Own, Placed, Placement};
use rustix::process::geteuid;

/// Moves this process into a cgroup under `parent`, or else into one that it can find. Root's guest
/// gets the latter only if it `has_init`. If an ordinary user's guest gets none, this also returns
/// the reason.
///
/// Call this before the guest's RAM is mapped, since a page stays charged to the cgroup that first
/// touched it.
pub fn enter_cgroup(
    parent: Option<&Path>,
    name: &Name,
    has_init: bool,
) -> anyhow::Result<(Placed, Option<String>)> {
    let name = name.to_string();
    let is_root = geteuid().is_root();
    Ok(match parent {
        Some(parent) => (Own::enter_as_vmm(parent, &name)?.into(), None),
        None if is_root && !has_init => Default::default(),
        None => match Placement::find().and_then(|place| place.enter(&name)) {
            Ok(placed) => (placed, None),
            Err(_) if is_root => Default::default(),
            Err(obstacle) => {
                (Placed::default(), Some(format!("{obstacle}; {}", obstacle.remedy())))
            }
        },
    })
}
