//! Giving a VMM a cgroup of its own.

use std::path::Path;

use ebb_cgroup::{Own, Placed, Placement};
use rustix::process::geteuid;

use crate::Config;

/// Moves this process into a cgroup under `parent`, or else into one that it can find. If an ordinary
/// user's guest gets none, this notes the reason in `config`.
///
/// Call this before the guest's RAM is mapped, since a page stays charged to the cgroup that first
/// touched it.
pub fn enter_cgroup(parent: Option<&Path>, config: &mut Config) -> anyhow::Result<Placed> {
    let name = config.name.to_string();
    let is_root = geteuid().is_root();
    Ok(match parent {
        Some(parent) => Own::enter_as_vmm(parent, &name)?.into(),
        None if is_root && !config.has_init() => Placed::default(),
        None => Placement::find().and_then(|place| place.enter(&name)).unwrap_or_else(|obstacle| {
            config.cgroup_obstacle = (!is_root).then(|| obstacle.to_string());
            Placed::default()
        }),
    })
}
