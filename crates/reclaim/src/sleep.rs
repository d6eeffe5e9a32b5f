//! Whether a guest is sleeping. That costs it most of its weight, so a short pause in its work must not count.

use std::time::Duration;

use crate::tuning::{SLEEP_DELAY, SLEEPING_CPU, WAKING_CPU};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Sleep {
    #[default]
    Awake,
    Idle {
        since: Duration,
    },
    Asleep,
}

impl Sleep {
    /// `cpu` is the fraction of a CPU that the guest has been using.
    pub fn step(&mut self, now: Duration, cpu: f64) {
        *self = match *self {
            Self::Asleep if cpu < WAKING_CPU => Self::Asleep,
            _ if cpu >= SLEEPING_CPU => Self::Awake,
            Self::Idle { since } if now >= since + SLEEP_DELAY => Self::Asleep,
            Self::Idle { since } => Self::Idle { since },
            Self::Awake | Self::Asleep => Self::Idle { since: now },
        };
    }
}
