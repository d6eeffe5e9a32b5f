//! Steering the host's OOM killer, and noticing when it has ended a guest.

use std::time::Duration;

use ebb_reclaim::{Standing, oom_scores};

use crate::guest::Guest;
use crate::notices::Notices;
use crate::shared::State;
use crate::{Gap, Kernel};

/// A kill that is older than twice this cannot be that of a guest which has just gone.
const SAMPLE_PERIOD: Duration = Duration::from_secs(10);

/// Brings each guest's `oom_score_adj` up to date.
pub(crate) fn steer(state: &mut State, notices: &Notices) {
    let standing = |guest: &Guest| {
        let (weight, minimum) =
            guest.last_status().map_or((1, 0), |status| (status.weight, status.min_memory_bytes));
        let held = guest
            .last_status()
            .and_then(|status| status.resident_bytes)
            .unwrap_or(guest.measurement.held);
        Standing { weight, is_within_minimum: minimum > 0 && held <= minimum }
    };
    let scores = oom_scores(&state.guests.values().map(standing).collect::<Vec<_>>());
    let is_steering = scores.iter().any(|&score| score > 0);
    for ((name, guest), score) in state.guests.iter_mut().zip(scores) {
        let score = is_steering.then_some(score);
        if std::mem::replace(&mut guest.oom_score, score) != score && !guest.set_oom_score(score) {
            notices.warn_once(Gap::OomScore, Some(name));
        }
    }
}

/// The host's OOM kills.
#[derive(Default)]
pub(crate) struct Kills {
    /// Guests that the OOM killer has ended.
    pub guests: u64,
    /// The kernel's count at the last two samples, plus the kills of guests since. The older is first.
    explained: [u64; 2],
    next_sample: Option<Duration>,
}

impl Kills {
    pub fn sample(&mut self, now: Duration, kernel: &dyn Kernel) {
        if self.next_sample.is_none_or(|due| now >= due) {
            let count = kernel.oom_kills();
            self.explained = [self.next_sample.map_or(count, |_| self.explained[1]), count];
            self.next_sample = Some(now + SAMPLE_PERIOD);
        }
    }

    /// Whether the kernel has recently killed a process that is not known to have been a guest.
    pub fn has_unexplained(&self, kernel: &dyn Kernel) -> bool {
        kernel.oom_kills() > self.explained[0]
    }

    pub fn add_guest(&mut self) {
        self.guests += 1;
        self.explained[0] += 1;
        self.explained[1] = self.explained[1].max(self.explained[0]);
    }
}
