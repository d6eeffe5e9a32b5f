//! Noticing when the host's OOM killer has ended a guest.

use std::time::Duration;

use crate::Kernel;

/// How often the kernel's count of OOM kills is sampled. A kill is attributed to a guest that has
/// gone only within two of these periods.
const SAMPLE_PERIOD: Duration = Duration::from_secs(10);

/// The host's OOM kills.
#[derive(Default)]
pub(crate) struct OomKills {
    /// Guests that the OOM killer has ended.
    pub guests: u64,
    /// The kills that cannot be those of a guest that goes now: the kernel's count at each of the
    /// last two samples, plus the kills attributed to guests since. The older sample is first.
    explained: [u64; 2],
    next_sample: Option<Duration>,
}

impl OomKills {
    pub fn sample(&mut self, now: Duration, kernel: &dyn Kernel) {
        if self.next_sample.is_none_or(|due| now >= due) {
            let count = kernel.oom_kills();
            let is_first = self.next_sample.is_none();
            self.explained = [if is_first { count } else { self.explained[1] }, count];
            self.next_sample = Some(now + SAMPLE_PERIOD);
        }
    }

    /// Whether the kernel has recently killed a process that is not known to have been a guest.
    pub fn has_unexplained(&self, kernel: &dyn Kernel) -> bool {
        kernel.oom_kills() > self.explained[0]
    }

    /// Counts a guest as killed, so that the same kill is not attributed to another.
    pub fn add_guest(&mut self) {
        self.guests += 1;
        self.explained[0] += 1;
        self.explained[1] = self.explained[1].max(self.explained[0]);
    }
}
