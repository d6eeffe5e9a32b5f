//! When a guest was last at work. The kernel's count of its CPU time says so without waking it, and its VMM adds what
//! its devices have done.

use std::time::Duration;

use ebb_api::Status;
use ebb_reclaim::ACTIVE_CPU;

/// Times are since the service started.
pub(crate) struct LastActive {
    at: Duration,
    /// When the CPU time was last read, and what it was.
    mark: (Duration, Duration),
    /// What `at` was after the last poll, and the VMM's count of CPU time for its API then.
    polled: (Duration, Duration),
    /// The CPU time since that poll beyond what an idle guest uses.
    excess: Duration,
}

impl LastActive {
    /// A guest that has just been found may be at work.
    pub fn new(now: Duration, cpu: Duration) -> Self {
        Self { at: now, mark: (now, cpu), polled: (now, Duration::ZERO), excess: Duration::ZERO }
    }

    pub fn at(&self) -> Duration {
        self.at
    }

    /// When the CPU time was last read.
    pub fn read_at(&self) -> Duration {
        self.mark.0
    }

    pub fn note(&mut self, at: Duration) {
        (self.at, self.polled.0) = (self.at.max(at), self.polled.0.max(at));
    }

    pub fn take_cpu(&mut self, now: Duration, cpu: Duration) {
        let (then, before) = std::mem::replace(&mut self.mark, (now, cpu));
        let excess = cpu.saturating_sub(before).saturating_sub((now - then).mul_f64(ACTIVE_CPU));
        if !excess.is_zero() {
            (self.at, self.excess) = (now, self.excess + excess);
        }
    }

    /// Leaves out all CPU time since it was last read.
    pub fn restart(&mut self, now: Duration, cpu: Duration) {
        self.mark = (now, cpu);
    }

    /// Leaves out CPU time that the service itself has caused.
    pub fn excuse(&mut self, cpu: Duration) {
        self.mark.1 += cpu;
    }

    /// CPU time that turns out to have gone to the VMM's API, as for a scrape, was no work after all.
    pub fn take_status(&mut self, now: Duration, status: &Status) {
        let api = Duration::from_millis(status.api_cpu_ms);
        if std::mem::take(&mut self.excess) <= api.saturating_sub(self.polled.1) {
            self.at = self.polled.0;
        }
        self.polled = (self.at, api);
        self.note(
            status
                .idle_ms
                .map_or(Duration::ZERO, |idle| now.saturating_sub(Duration::from_millis(idle))),
        );
    }
}
