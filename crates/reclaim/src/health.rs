//! Whether reclaim has harmed a guest.

use std::time::Duration;

use crate::Action;
use crate::tuning::SETTLE_TIME;

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Health {
    #[default]
    Unharmed,
    /// Harm was seen within the last [`SETTLE_TIME`].
    Harmed {
        last_harm: Duration,
        next_report: Duration,
    },
    Recovering {
        last_harm: Duration,
    },
}

impl Health {
    /// Harmed → Recovering, once the harm has stopped for long enough.
    pub fn recover(&mut self, now: Duration) {
        if let Self::Harmed { last_harm, .. } = *self
            && now >= last_harm + SETTLE_TIME
        {
            *self = Self::Recovering { last_harm };
        }
    }

    /// Any state → Harmed. Returns the decision to report: one back-off at the start of a spell of harm, and
    /// then a reminder at a fixed pace, however often the guest is polled.
    pub fn harm(&mut self, now: Duration) -> Option<Action> {
        let (action, next_report) = match *self {
            Self::Harmed { next_report, .. } if now < next_report => (None, next_report),
            Self::Harmed { .. } => (Some(Action::Protect), now + SETTLE_TIME),
            Self::Unharmed | Self::Recovering { .. } => (Some(Action::BackOff), now + SETTLE_TIME),
        };
        *self = Self::Harmed { last_harm: now, next_report };
        action
    }

    /// Any state → Harmed, for harm that a trim has found and reported itself.
    pub fn harm_by_trim(&mut self, now: Duration) {
        let next_report =
            if let Self::Harmed { next_report, .. } = *self { next_report } else { now };
        *self = Self::Harmed { last_harm: now, next_report };
    }

    pub fn last_harm(self) -> Option<Duration> {
        match self {
            Self::Unharmed => None,
            Self::Harmed { last_harm, .. } | Self::Recovering { last_harm } => Some(last_harm),
        }
    }
}
