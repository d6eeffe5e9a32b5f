//! When a guest's share of a tight budget is enforced with swap.

use std::time::Duration;

use crate::tuning::{TRIM_GRACE_PERIOD, WINDOW};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Ceiling {
    /// The guest wants no more than its share, or the kernel enforces the budget.
    #[default]
    Within,
    /// It wants more. Cheaper actions, in this guest or in others, have a moment to make room.
    Grace { over_since: Duration },
    /// Whatever it holds above its share is offloaded.
    Enforced { over_since: Duration },
}

impl Ceiling {
    pub fn step(&mut self, now: Duration, is_over: bool, is_trimming: bool) {
        let over_since = match *self {
            Self::Within => now,
            Self::Grace { over_since } | Self::Enforced { over_since } => over_since,
        };
        let grace_period = if is_trimming { TRIM_GRACE_PERIOD } else { WINDOW };
        *self = if !is_over {
            Self::Within
        } else if now < over_since + grace_period {
            Self::Grace { over_since }
        } else {
            Self::Enforced { over_since }
        };
    }
}
