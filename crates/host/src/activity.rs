//! Tracks when a guest was last at work.
//!
//! The kernel's count of the VMM's CPU time shows that without waking the guest. Each poll of the
//! VMM adds when the guest's devices were last in use.
//!
//! The CPU time includes what the VMM spends on serving its API, which is not the guest's work, and
//! only a poll can tell the two apart. So new CPU time counts as work provisionally, until the next
//! poll. But if the API explained all of it last time, new CPU time does not count until a poll has
//! confirmed it.

use std::time::Duration;

use ebb_api::Status;
use ebb_reclaim::ACTIVE_CPU;

/// CPU time beyond what an idle guest uses.
#[derive(Clone, Copy)]
struct Excess {
    cpu: Duration,
    last_seen: Duration,
}

/// When one guest was last at work. Times are since the service started.
pub(crate) struct LastActive {
    /// The last activity that is certain, whatever a later poll shows.
    confirmed_at: Duration,
    /// When the process's CPU time was last read.
    read_at: Duration,
    process_cpu: Duration,
    /// The VMM's count of CPU time for its API, at the last poll.
    api_cpu: Duration,
    /// The CPU time since the last poll that may have been work.
    excess: Option<Excess>,
    /// Whether the VMM's API explained all of the last excess.
    has_busy_api: bool,
}

impl LastActive {
    /// Starts by assuming that the guest is at work. `cpu` is the CPU time of its VMM so far.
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

    /// When the guest was last at work, including provisional activity.
    pub fn at(&self) -> Duration {
        let unconfirmed = self.excess.filter(|_| !self.has_busy_api);
        unconfirmed.map_or(self.confirmed_at, |excess| excess.last_seen.max(self.confirmed_at))
    }

    /// When the CPU time was last read.
    pub fn read_at(&self) -> Duration {
        self.read_at
    }

    /// Whether there is CPU time that will not count as work until a poll confirms it.
    pub fn needs_confirmation(&self) -> bool {
        self.has_busy_api && self.excess.is_some()
    }

    /// Records that the guest was certainly at work at this time.
    pub fn mark_active(&mut self, at: Duration) {
        self.confirmed_at = self.confirmed_at.max(at);
    }

    /// Records a reading of the VMM's total CPU time.
    pub fn record_cpu(&mut self, now: Duration, cpu: Duration) {
        let idle_use = (now - self.read_at).mul_f64(ACTIVE_CPU);
        let beyond = cpu.saturating_sub(self.process_cpu).saturating_sub(idle_use);
        if !beyond.is_zero() {
            let earlier = self.excess.map_or(Duration::ZERO, |excess| excess.cpu);
            self.excess = Some(Excess { cpu: earlier + beyond, last_seen: now });
        }
        self.restart(now, cpu);
    }

    /// Records a reading of the CPU time, and counts none of its increase as work.
    pub fn restart(&mut self, now: Duration, cpu: Duration) {
        self.read_at = now;
        self.process_cpu = cpu;
    }

    /// Exempts CPU time that the service itself has caused from counting as work.
    pub fn exempt_cpu(&mut self, cpu: Duration) {
        self.process_cpu += cpu;
    }

    /// Confirms or discards the provisional activity, going by the reply to a poll, if there was
    /// one. `poll_cpu` is what the poll itself has cost the VMM.
    pub fn record_poll(&mut self, now: Duration, status: Option<&Status>, poll_cpu: Duration) {
        let api_cpu = status.map_or(self.api_cpu, |it| Duration::from_millis(it.api_cpu_ms));
        let for_other_clients = api_cpu.saturating_sub(self.api_cpu).saturating_sub(poll_cpu);
        self.api_cpu = api_cpu;
        if let Some(excess) = self.excess.take() {
            self.has_busy_api = excess.cpu <= for_other_clients;
            if !self.has_busy_api {
                self.mark_active(excess.last_seen);
            }
        }
        if let Some(idle) = status.and_then(|status| status.idle_ms) {
            self.mark_active(now.saturating_sub(Duration::from_millis(idle)));
        }
    }
}
