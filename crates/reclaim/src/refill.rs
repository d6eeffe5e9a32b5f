//! Whether what a trim has returned stays returned.
//!
//! Other VMMs discard ballooned memory 4 KiB at a time and leave the rest of each huge page mapped, so khugepaged can
//! fill it in again. Trimming such a guest over and over would cost it its CPU, and gain nothing.

use crate::inflation::unused;
use crate::{Balloon, Observation};

/// What has been seen since the last trim of a guest that has slept ever since.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Refill {
    #[default]
    Unknown,
    Watching {
        /// What the trim took.
        taken: u64,
        /// What the host then held that the guest was not using, and the guest's cache.
        unused: u64,
        cache: u64,
    },
    /// Over half of that is back, and the guest has not used it.
    Refilled { cache: u64 },
}

impl Refill {
    pub fn after_trim(taken: u64, observation: &Observation, balloon: &Balloon) -> Self {
        Self::Watching { taken, unused: unused(observation, balloon), cache: balloon.cache() }
    }

    /// Returns whether it has just found the memory refilled.
    pub fn observe(
        &mut self,
        observation: &Observation,
        balloon: &Balloon,
        is_awake: bool,
    ) -> bool {
        match *self {
            Self::Watching { .. } if is_awake => *self = Self::Unknown,
            Self::Watching { cache, .. } | Self::Refilled { cache }
                if balloon.cache() >= cache.saturating_add(observation.min_trim()) =>
            {
                *self = Self::Unknown
            }
            Self::Watching { taken, unused: left, cache }
                if unused(observation, balloon).saturating_sub(left)
                    > (taken / 2).max(observation.min_trim()) =>
            {
                *self = Self::Refilled { cache };
                return true;
            }
            _ => {}
        }
        false
    }

    /// Whether another trim would take only what the host has put back.
    pub fn is_refilled(self) -> bool {
        matches!(self, Self::Refilled { .. })
    }
}

#[cfg(test)]
mod tests {
    use ebb_stats::GuestStats;

    use super::*;
    use crate::tuning::MIB;

    /// A guest of 1 GiB that uses 100 MiB beside its cache.
    fn guest(held: u64, cache: u64) -> (Observation, Balloon) {
        let stats = GuestStats {
            available_bytes: Some(924 * MIB),
            cache_bytes: Some(cache * MIB),
            ..GuestStats::default()
        };
        (
            Observation { size: 1024 * MIB, held: held * MIB, ..Observation::default() },
            Balloon { actual: 0, stats },
        )
    }

    #[test]
    fn memory_that_comes_back_unused_stops_trims_until_the_cache_grows() {
        let (observation, balloon) = guest(110, 5);
        let trimmed = Refill::after_trim(400 * MIB, &observation, &balloon);
        let observe = |refill: &mut Refill, held, cache, is_awake| {
            let (observation, balloon) = guest(held, cache);
            (refill.observe(&observation, &balloon, is_awake), refill.is_refilled())
        };
        let mut refill = trimmed;
        assert_eq!(observe(&mut refill, 300, 5, false), (false, false));
        assert_eq!(observe(&mut refill, 320, 5, false), (true, true));
        assert_eq!(observe(&mut refill, 400, 5, true), (false, true));
        assert_eq!(observe(&mut refill, 400, 50, false), (false, false));
        // A guest that has worked may have used that memory itself.
        assert_eq!(observe(&mut { trimmed }, 400, 5, true), (false, false));
    }
}
