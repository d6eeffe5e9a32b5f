//! `--parent-cgroup`: the `memory.low` of the cgroup above the guests.
//!
//! A guest's `memory.low` counts only as far as its parent has protection to hand down. But systemd mounts
//! cgroups with `memory_recursiveprot`, which spreads whatever the children do not claim over all of
//! them. A fixed amount on the parent would so protect every guest at all times. It must follow the sum
//! of what they claim.

use ebb_cgroup::{Bounds, Cgroup};

use crate::guest::Guest;
use crate::notices::{Gap, Notices};

/// The guests protect at most this fraction of the host's memory from the host's own programs.
const MAX_SHARE_DIVISOR: u64 = 2;

/// Dropping this puts the operator's value back.
pub(crate) struct Parent {
    cgroup: Cgroup,
    bounds: Bounds,
}

impl Parent {
    pub fn new(cgroup: Cgroup) -> Self {
        Self { bounds: Bounds::of(cgroup.clone()), cgroup }
    }

    pub fn follow<'a>(
        &mut self,
        guests: impl Iterator<Item = &'a Guest>,
        host_memory: u64,
        notices: &Notices,
    ) {
        let below = guests.filter(|guest| {
            guest
                .process
                .cgroup()
                .is_some_and(|cgroup| cgroup.path().starts_with(self.cgroup.path()))
        });
        // The kernel takes a cgroup to claim no more than it uses.
        let claimed: u64 = below.map(|guest| guest.protected.min(guest.measurement.held)).sum();
        if self.bounds.protect(claimed.min(host_memory / MAX_SHARE_DIVISOR)).is_err() {
            notices.warn_once(Gap::ParentProtection, None);
        }
    }
}
