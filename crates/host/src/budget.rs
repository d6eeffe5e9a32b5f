//! How much the guests may hold together.

use std::str::FromStr;

use ebb_cgroup::Cgroup;
use ebb_reclaim::RESERVE_DIVISOR;
use ebb_units::{Size, parse_percentage};

use crate::{Charges, HostMemory};

/// An amount of the host's memory, as `--budget` takes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    /// A number of bytes.
    Size(Size),
    /// A share of the host's memory, in millionths.
    Share(u32),
}

impl Budget {
    pub(crate) fn bytes_of(self, host_memory: u64) -> u64 {
        match self {
            Self::Size(size) => size.0,
            Self::Share(millionths) => host_memory / 1000 * u64::from(millionths) / 1000,
        }
    }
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
        if is_nothing { Err("it must be more than 0".into()) } else { Ok(budget) }
    }
}

/// What the guests can have at one moment, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Capacity {
    pub memory: HostMemory,
    /// The value of `--budget`.
    pub allowed: u64,
    /// The budget in force. It is less than `allowed` if the host's other programs leave less.
    pub budget: u64,
}

impl Capacity {
    pub fn new(budget: Budget, memory: HostMemory, charges: &Charges) -> Self {
        let allowed = budget.bytes_of(memory.total);
        // `MemAvailable` includes the guests' page cache, so that must not be added twice.
        let without_cache = charges.total.saturating_sub(charges.cache);
        let left = without_cache
            .saturating_add(memory.available)
            .saturating_sub(memory.total / RESERVE_DIVISOR);
        Self { memory, allowed, budget: allowed.min(left) }
    }

    /// Returns `bytes`, or the limit of the guests' common cgroup if that is lower.
    pub fn limited(&self, bytes: u64) -> u64 {
        bytes.min(self.memory.limit.unwrap_or(u64::MAX))
    }
}

/// Returns the deepest cgroup that contains the parent of the first of `cgroups` and all the rest.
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
    fn the_budget_shrinks_when_other_programs_leave_too_little() {
        let budget = |available| {
            let memory = HostMemory { total: 10_000, available, limit: None };
            let charges = Charges { total: 600, cache: 100, ..Charges::default() };
            Capacity::new(Budget::Size(Size(800)), memory, &charges).budget
        };
        assert_eq!([8000, 700].map(budget), [800, 700]);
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
