//! How much the guests may hold together.

use std::str::FromStr;

use ebb_cgroup::Cgroup;
use ebb_units::{Size, parse_percentage};

use crate::{Charges, HostMemory};

/// The budget shrinks so that this fraction of the host's memory stays available.
const HOST_RESERVE_DIVISOR: u64 = 20;
/// Guests make room for the host's cache of their images, up to this fraction of the budget. More is dropped.
const CACHE_DIVISOR: u64 = 8;
/// Guests keep this fraction of the budget whatever else they cost. Offloading memory that does not compress fills
/// zram as fast as it empties the guests, so without a bound they would be left with nothing.
const MIN_HELD_DIVISOR: u64 = 2;

/// `--budget`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// So many bytes.
    Size(Size),
    /// So many millionths of the host's memory.
    Share(u32),
}

impl FromStr for Budget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let budget = if text.trim_end().ends_with('%') {
            parse_percentage(text).map(Self::Share).map_err(|error| error.to_string())?
        } else {
            text.parse()
                .map(Self::Size)
                .map_err(|error| format!("{error}, or a share such as 80%"))?
        };
        let is_nothing = matches!(budget, Self::Size(Size(0)) | Self::Share(0));
        if is_nothing { Err("a budget must be more than 0".into()) } else { Ok(budget) }
    }
}

/// What the guests can have at one moment, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Capacity {
    pub memory: HostMemory,
    /// What the operator allows.
    pub allowed: u64,
    /// The same, or less if other programs have left less.
    pub budget: u64,
    /// The part of that for the guests' own memory, once the kernel's, zram's and some page cache is taken off.
    pub for_held: u64,
    /// The page cache that has to go for the budget to be kept.
    pub excess_cache: u64,
}

impl Capacity {
    /// `held` is the part of `charges` that is the guests' own memory, and `droppable` the page cache that the
    /// service may drop. The rest of that is left to the kernel, and the droppable part does not make up for it.
    pub fn new(
        budget: Budget,
        memory: HostMemory,
        held: u64,
        droppable: u64,
        charges: &Charges,
    ) -> Self {
        let allowed = match budget {
            Budget::Size(size) => size.0,
            Budget::Share(millionths) => memory.total / 1000 * u64::from(millionths) / 1000,
        };
        // The host counts page cache as available.
        let pinned = charges.total.saturating_sub(charges.cache).max(held);
        let left = pinned
            .saturating_add(memory.available)
            .saturating_sub(memory.total / HOST_RESERVE_DIVISOR);
        let budget = allowed.min(left);
        let kept_cache = charges.cache.min(budget / CACHE_DIVISOR);
        let for_held =
            budget.saturating_sub(pinned - held + kept_cache).max(budget / MIN_HELD_DIVISOR);
        let further_cache = droppable.min(charges.cache - kept_cache);
        let excess_cache =
            (pinned + kept_cache + further_cache).saturating_sub(budget).min(further_cache);
        Self { memory, allowed, budget, for_held, excess_cache }
    }

    /// An amount, or the guests' cgroup limit if that is lower.
    pub fn limited(&self, bytes: u64) -> u64 {
        bytes.min(self.memory.limit.unwrap_or(u64::MAX))
    }
}

/// The lowest cgroup above all of these.
pub(crate) fn common_parent(mut cgroups: impl Iterator<Item = Cgroup>) -> Option<Cgroup> {
    let first = cgroups.next()?.ancestors().nth(1)?;
    cgroups.try_fold(first, |common, cgroup| {
        let path = cgroup.path();
        if path.starts_with(common.path()) {
            return Some(common);
        }
        common.ancestors().find(|level| path.starts_with(level.path()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_guests_cost_beside_their_own_memory_comes_off_the_budget() {
        let capacity = |held, other, cache, droppable| {
            let memory = HostMemory { total: 10_000, available: 8000, limit: None };
            let charges = Charges { total: held + other + cache, cache, ..Charges::default() };
            let capacity =
                Capacity::new(Budget::Size(Size(800)), memory, held, droppable, &charges);
            (capacity.for_held, capacity.excess_cache)
        };
        assert_eq!(capacity(500, 50, 30, 30), (720, 0));
        assert_eq!(
            capacity(200, 50, 500, 500),
            (650, 0),
            "a large cache stays while there is room"
        );
        assert_eq!(capacity(600, 50, 500, 500), (650, 350));
        assert_eq!(
            capacity(600, 50, 500, 30),
            (650, 0),
            "a shared image pushes out no other cache"
        );
        assert_eq!(capacity(600, 700, 0, 0), (400, 0));
    }

    #[test]
    fn a_budget_is_a_size_or_a_share() {
        assert_eq!("1.5G".parse(), Ok(Budget::Size(Size::mib(1536))));
        assert_eq!("12.5 %".parse(), Ok(Budget::Share(125_000)));
        for (text, hint) in
            [("80", "80%"), ("101%", "to 100%"), ("0", "more than 0"), ("0%", "more than 0")]
        {
            assert!(text.parse::<Budget>().unwrap_err().contains(hint), "{text}");
        }
    }
}
