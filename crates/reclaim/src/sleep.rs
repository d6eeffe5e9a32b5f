//! Whether a guest is sleeping. Only then is it trimmed or parked without need, and it loses most of its weight,
//! so a short pause in its work must not count.

use std::time::Duration;

use ebb_stats::Tag;

use crate::signals::Rates;
use crate::tuning::*;
use crate::{Balloon, Observation};

#[derive(Debug, Default)]
pub(crate) struct Sleep {
    state: State,
    /// The balloon's size and the bytes paged out, at the last poll.
    moved: (u64, u64),
    /// Until then, the CPU time that is measured may be that of a trim or a page-out.
    excused_until: Duration,
    /// Whether the policy's own trim is the cause of that. Only then does a pause go on through it.
    is_trimmed: bool,
    last_asleep: Option<Duration>,
    /// The guest's own count of its page faults at the last poll, and when it gave that.
    faults: Option<(u64, Duration)>,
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
    pub fn step(&mut self, now: Duration, observation: &Observation, rates: &Rates, lease: u64) {
        let moved =
            (observation.balloon.map_or(0, |balloon| balloon.actual), observation.paging.paged_out);
        if std::mem::replace(&mut self.moved, moved) != moved || observation.paging.is_busy {
            self.excused_until = now + 2 * WINDOW;
        }
        let is_excused = now < self.excused_until;
        self.is_trimmed = is_excused && (self.is_trimmed || lease > 0);
        let has_started_a_job = self.is_faulting(now, observation) && is_excused;
        let is_wanted = rates.reads + rates.writes > IDLE_DISK_RATE
            || observation.is_woken()
            || has_started_a_job;
        self.state = match self.state {
            _ if is_wanted => State::Awake,
            State::Asleep { .. } if rates.cpu < WAKING_CPU || is_excused => self.state,
            State::Awake if rates.cpu >= SLEEPING_CPU => State::Awake,
            _ if rates.cpu >= SLEEPING_CPU && !self.is_trimmed => State::Awake,
            State::Pausing { since } if now >= since + SLEEP_DELAY => State::Asleep { since },
            State::Pausing { .. } => self.state,
            State::Awake | State::Asleep { .. } => State::Pausing { since: now },
        };
        if self.is_asleep() {
            self.last_asleep = Some(now);
        }
    }

    /// Programs that start or grow take page faults in the guest, and its balloon takes none.
    fn is_faulting(&mut self, now: Duration, observation: &Observation) -> bool {
        let sample = observation.balloon.and_then(|Balloon { stats, .. }| {
            Some((stats.get(Tag::MinorFaults)?, now.saturating_sub(stats.age())))
        });
        let both = std::mem::replace(&mut self.faults, sample).zip(sample);
        both.is_some_and(|((before, then), (count, at))| {
            let time = at.saturating_sub(then).max(BUSY_POLL_PERIOD);
            count.saturating_sub(before) as f64 > WAKING_FAULT_RATE * time.as_secs_f64()
        })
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

#[cfg(test)]
mod tests {
    use ebb_stats::GuestStats;

    use super::*;

    #[test]
    fn a_job_that_starts_during_a_trim_wakes_the_guest_and_the_trim_does_not() {
        let mut sleep = Sleep::default();
        let mut is_asleep = |second, cpu, actual, faults| {
            let mut stats = GuestStats::default();
            stats.set(Tag::MinorFaults, faults);
            let observation =
                Observation { balloon: Some(Balloon { actual, stats }), ..Observation::default() };
            sleep.step(
                Duration::from_secs(second),
                &observation,
                &Rates { cpu, ..Rates::default() },
                actual,
            );
            sleep.is_asleep()
        };
        assert!(!is_asleep(0, 0.0, 0, 0) && is_asleep(30, 0.0, 0, 0));
        assert!(is_asleep(31, 1.0, 100 * MIB, 500));
        assert!(!is_asleep(32, 1.0, 200 * MIB, 9000));
    }
}
