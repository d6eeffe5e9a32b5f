//! When a guest was last at work. The kernel's count of its CPU time says so without waking it, and its VMM adds what
//! its devices have done.
//!
//! That count includes the VMM's time for its API, which is no work. Between two polls the API is taken to be as busy
//! as it has lately been, and each poll takes back any activity that the API accounts for.

use std::time::Duration;

use ebb_api::Status;
use ebb_reclaim::{ACTIVE_CPU, SETTLE_TIME};

/// A count of CPU time, and when it was read.
#[derive(Clone, Copy)]
struct Reading {
    at: Duration,
    cpu: Duration,
}

/// Times are since the service started.
pub(crate) struct LastActive {
    at: Duration,
    /// The part of `at` that no later poll can take back.
    confirmed_at: Duration,
    /// The whole VMM's CPU time.
    process: Reading,
    /// The CPU time since the last poll beyond what an idle guest uses.
    excess: Duration,
    /// The API's CPU time at the last poll, and what has been allowed for it since.
    expected_api_cpu: Duration,
    /// The share of a CPU that the API has lately used.
    api_share: f64,
    /// The API's CPU time from which the next `api_share` is measured.
    api_window: Option<Reading>,
}

impl LastActive {
    /// A guest that has just been found may be at work.
    pub fn new(now: Duration, cpu: Duration) -> Self {
        Self {
            at: now,
            confirmed_at: now,
            process: Reading { at: now, cpu },
            excess: Duration::ZERO,
            expected_api_cpu: Duration::ZERO,
            api_share: 0.0,
            api_window: None,
        }
    }

    pub fn at(&self) -> Duration {
        self.at
    }

    /// When the CPU time was last read.
    pub fn read_at(&self) -> Duration {
        self.process.at
    }

    pub fn note(&mut self, at: Duration) {
        self.at = self.at.max(at);
        self.confirmed_at = self.confirmed_at.max(at);
    }

    pub fn take_cpu(&mut self, now: Duration, cpu: Duration) {
        let before = std::mem::replace(&mut self.process, Reading { at: now, cpu });
        let elapsed = now - before.at;
        self.expected_api_cpu =
            self.expected_api_cpu.saturating_add(elapsed.mul_f64(self.api_share));
        let idle_use = elapsed.mul_f64(ACTIVE_CPU + self.api_share);
        let excess = cpu.saturating_sub(before.cpu).saturating_sub(idle_use);
        if !excess.is_zero() {
            self.at = now;
            self.excess += excess;
        }
    }

    /// Leaves out all CPU time since it was last read.
    pub fn restart(&mut self, now: Duration, cpu: Duration) {
        self.process = Reading { at: now, cpu };
    }

    /// Leaves out CPU time that the service itself has caused.
    pub fn excuse(&mut self, cpu: Duration) {
        self.process.cpu += cpu;
    }

    pub fn take_status(&mut self, now: Duration, status: &Status) {
        let api = Reading { at: now, cpu: Duration::from_millis(status.api_cpu_ms) };
        if self.excess <= api.cpu.saturating_sub(self.expected_api_cpu) {
            self.at = self.confirmed_at;
        }
        self.confirmed_at = self.at;
        self.excess = Duration::ZERO;
        self.expected_api_cpu = api.cpu;
        if let Some(idle) = status.idle_ms {
            self.note(now.saturating_sub(Duration::from_millis(idle)));
        }

        // Between two polls in quick succession the API has done little but answer those.
        let start = *self.api_window.get_or_insert(api);
        if now >= start.at + SETTLE_TIME {
            self.api_share =
                api.cpu.saturating_sub(start.cpu).div_duration_f64(now - start.at).min(1.0);
            self.api_window = Some(api);
        }
    }
}
