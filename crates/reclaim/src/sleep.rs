//! Whether a guest is sleeping. Only then is it trimmed or parked without need, and it loses most of its weight,
//! so a short pause in its work must not count.

use std::time::Duration;

use crate::Observation;
use crate::signals::Rates;
use crate::tuning::*;

#[derive(Debug, Default)]
pub(crate) struct Sleep {
    state: State,
    /// The balloon's size and the bytes paged out, at the last poll.
    moved: (u64, u64),
    /// Until then, the CPU time that is measured may be that of a trim or a page-out.
    excused_until: Duration,
    last_asleep: Option<Duration>,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    #[default]
    Awake,
    Pausing {
        since: Duration,
    },
    Asleep {
        since: Duration,
    },
}

impl Sleep {
    pub fn step(&mut self, now: Duration, observation: &Observation, rates: &Rates) {
        let moved =
            (observation.balloon.map_or(0, |balloon| balloon.actual), observation.paging.paged_out);
        if std::mem::replace(&mut self.moved, moved) != moved || observation.paging.is_busy {
            self.excused_until = now + 2 * WINDOW;
        }
        let is_wanted = rates.reads + rates.writes > IDLE_DISK_RATE || observation.is_woken();
        self.state = match self.state {
            _ if is_wanted => State::Awake,
            State::Asleep { .. } if rates.cpu < WAKING_CPU || now < self.excused_until => {
                self.state
            }
            _ if rates.cpu >= SLEEPING_CPU => State::Awake,
            State::Pausing { since } if now >= since + SLEEP_DELAY => State::Asleep { since },
            State::Pausing { .. } => self.state,
            State::Awake | State::Asleep { .. } => State::Pausing { since: now },
        };
        if self.is_asleep() {
            self.last_asleep = Some(now);
        }
    }

    /// Whether the guest is in a pause, or has not been up for long.
    pub fn may_sleep_soon(&self, now: Duration) -> bool {
        match self.state {
            State::Awake => self.last_asleep.is_some_and(|then| now < then + JOB_TIME),
            State::Pausing { .. } => true,
            State::Asleep { .. } => false,
        }
    }

    pub fn is_awake(&self) -> bool {
        matches!(self.state, State::Awake)
    }

    pub fn is_asleep(&self) -> bool {
        matches!(self.state, State::Asleep { .. })
    }

    /// When a guest that has paused will count as asleep.
    pub fn due(&self) -> Option<Duration> {
        if let State::Pausing { since } = self.state { Some(since + SLEEP_DELAY) } else { None }
    }

    /// How long the guest's CPU and disks have been idle.
    pub fn idle_time(&self, now: Duration) -> Duration {
        match self.state {
            State::Awake => Duration::ZERO,
            State::Pausing { since } | State::Asleep { since } => now - since,
        }
    }
}
