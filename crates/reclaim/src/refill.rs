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
