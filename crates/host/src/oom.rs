//! Noticing when the host's OOM killer has ended a guest.

use std::time::Duration;

use crate::Kernel;

/// A kill that is older than twice this cannot be that of a guest which has just gone.
const SAMPLE_PERIOD: Duration = Duration::from_secs(10);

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
