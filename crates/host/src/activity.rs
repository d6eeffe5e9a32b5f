//! When a guest was last at work. The kernel's count of its CPU time says so without waking it, and its VMM adds what
//! its devices have done.
//!
//! That count includes the VMM's time for its API, which is no work, and only a poll can tell the two apart. CPU time
//! counts as work until the next poll. But if the API accounted for it last time, it waits for a poll to confirm it.

use std::time::Duration;

use ebb_api::Status;
use ebb_reclaim::ACTIVE_CPU;

/// CPU time beyond what an idle guest uses.
#[derive(Clone, Copy)]
struct Excess {
    cpu: Duration,
    last_seen: Duration,
}

/// Times are since the service started.
pub(crate) struct LastActive {
    /// No later poll can take this back.
    confirmed_at: Duration,
    /// When the process's CPU time was last read.
    read_at: Duration,
    process_cpu: Duration,
    /// The VMM's count of CPU time for its API, at the last poll.
    api_cpu: Duration,
    /// Since that poll.
    excess: Option<Excess>,
    /// Whether the API accounted for the last excess.
    has_busy_api: bool,
}

impl LastActive {
    /// A guest that has just been found may be at work.
    pub fn new(now: Duration, cpu: Duration) -> Self {
        Self {
            confirmed_at: now,
            read_at: now,
            process_cpu: cpu,
            api_cpu: Duration::ZERO,
            excess: None,
            has_busy_api: false,
        }
    }

    pub fn at(&self) -> Duration {
        let unconfirmed = self.excess.filter(|_| !self.has_busy_api);
        unconfirmed.map_or(self.confirmed_at, |excess| excess.last_seen.max(self.confirmed_at))
    }

    /// When the CPU time was last read.
    pub fn read_at(&self) -> Duration {
        self.read_at
    }

    /// Whether there is CPU time that waits for a poll.
    pub fn is_in_doubt(&self) -> bool {
        self.has_busy_api && self.excess.is_some()
    }

    pub fn note(&mut self, at: Duration) {
        self.confirmed_at = self.confirmed_at.max(at);
    }

    pub fn take_cpu(&mut self, now: Duration, cpu: Duration) {
        let idle_use = (now - self.read_at).mul_f64(ACTIVE_CPU);
        let beyond = cpu.saturating_sub(self.process_cpu).saturating_sub(idle_use);
        if !beyond.is_zero() {
            let earlier = self.excess.map_or(Duration::ZERO, |excess| excess.cpu);
            self.excess = Some(Excess { cpu: earlier + beyond, last_seen: now });
        }
        self.restart(now, cpu);
    }

    /// Leaves out all CPU time since it was last read.
    pub fn restart(&mut self, now: Duration, cpu: Duration) {
        self.read_at = now;
        self.process_cpu = cpu;
    }

    /// Leaves out CPU time that the service itself has caused.
    pub fn excuse(&mut self, cpu: Duration) {
        self.process_cpu += cpu;
    }

    /// Takes in the reply to a poll, if there was one. The poll itself has cost the VMM `poll_cpu`.
    pub fn take_poll(&mut self, now: Duration, status: Option<&Status>, poll_cpu: Duration) {
        let api_cpu = status.map_or(self.api_cpu, |it| Duration::from_millis(it.api_cpu_ms));
        let for_others = api_cpu.saturating_sub(self.api_cpu).saturating_sub(poll_cpu);
        self.api_cpu = api_cpu;
        if let Some(excess) = self.excess.take() {
            self.has_busy_api = excess.cpu <= for_others;
            if !self.has_busy_api {
                self.note(excess.last_seen);
            }
        }
        if let Some(idle) = status.and_then(|status| status.idle_ms) {
            self.note(now.saturating_sub(Duration::from_millis(idle)));
        }
    }
}
