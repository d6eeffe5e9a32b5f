//! `--parent-cgroup`: the `memory.low` of the cgroup above the guests.
//!
//! A guest's `memory.low` counts only as far as its parent has protection to hand down. But systemd
//! mounts cgroups with `memory_recursiveprot`, which spreads whatever the children do not claim
//! over all of them. A fixed amount on the parent would therefore protect every guest at all times,
//! so the parent's value has to follow the sum of what the guests claim.

use ebb_cgroup::{Bounds, Cgroup};

use crate::gaps::{Gap, GapWarnings};
use crate::guest::Guest;

/// The parent's `memory.low` is at most the host's memory divided by this, so that the guests
/// cannot starve the host's own programs.
const MAX_SHARE_DIVISOR: u64 = 2;

/// The guests' parent cgroup. Dropping this restores the operator's `memory.low`.
pub(crate) struct Parent {
    cgroup: Cgroup,
    bounds: Bounds,
}

impl Parent {
    pub fn new(cgroup: Cgroup) -> Self {
        Self { bounds: Bounds::of(cgroup.clone()), cgroup }
    }

    /// Sets the parent's `memory.low` to the sum of what the guests below it claim.
    pub fn follow<'a>(
        &mut self,
        guests: impl Iterator<Item = &'a Guest>,
        host_memory: u64,
        warnings: &GapWarnings,
    ) {
        let below = guests.filter(|guest| {
            guest
                .process
                .cgroup()
                .is_some_and(|cgroup| cgroup.path().starts_with(self.cgroup.path()))
        });
        // The kernel caps a cgroup's claim at what the cgroup uses.
        let claimed: u64 = below.map(|guest| guest.protected.min(guest.measurement.held)).sum();
        if self.bounds.protect(claimed.min(host_memory / MAX_SHARE_DIVISOR)).is_err() {
            warnings.warn_once(Gap::ParentProtection, None);
        }
    }
}
