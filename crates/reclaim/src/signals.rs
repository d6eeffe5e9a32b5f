//! Turns a guest's counters into rates, and judges whether they show harm.

use std::time::Duration;

use crate::tuning::*;
use crate::{Observation, Reason, Swap};

/// Rates per second.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rates {
    /// Bytes that came back from swap.
    pub refaults: f64,
    /// The part of those that belongs to a working set. MGLRU counts a recent refault as both an
    /// activation and a restore, and the classic LRU as either, so it is the larger of the two.
    pub hot: f64,
    /// Seconds spent stalled on memory.
    pub stall: f64,
    /// Seconds of CPU time.
    pub cpu: f64,
    /// Bytes read from its disks.
    pub reads: f64,
    /// Bytes written to them.
    pub writes: f64,
}

impl Rates {
    fn between(old: &Observation, new: &Observation, time: Duration, swap: &Swap) -> Self {
        let seconds = time.max(WINDOW).as_secs_f64();
        let count =
            |read: fn(&Observation) -> u64| read(new).saturating_sub(read(old)) as f64 / seconds;
        let time = |read: fn(&Observation) -> Duration| {
            read(new).saturating_sub(read(old)).as_secs_f64() / seconds
        };
        let hot = count(|observation| observation.faults.activations)
            .max(count(|observation| observation.faults.restores));
        // KVM waits for swap on a disk in a kernel thread, outside the guest's cgroup and its PSI.
        let waits = count(|observation| observation.faults.major) * swap.latency.as_secs_f64();
        Self {
            refaults: count(|observation| observation.faults.refaults) * PAGE as f64,
            hot: hot * PAGE as f64,
            stall: time(|observation| observation.stall).max(waits),
            cpu: time(|observation| observation.cpu),
            reads: count(|observation| observation.disk_reads),
            writes: count(|observation| observation.disk_writes),
        }
    }

    /// Leaves out up to this many bytes a second of the refaults, and their part of the stall.
    fn discounting(self, most: f64, swap: &Swap) -> Self {
        let discounted = self.refaults.min(most);
        let share = if discounted > 0.0 { discounted / self.refaults } else { 0.0 };
        let longest = discounted / PAGE as f64 * (swap.latency + FAULT_TIME).as_secs_f64();
        Self {
            refaults: self.refaults - discounted,
            hot: self.hot * (1.0 - share),
            stall: self.stall - longest.min(self.stall * share),
            ..self
        }
    }

    fn max(self, other: Self) -> Self {
        Self {
            refaults: self.refaults.max(other.refaults),
            hot: self.hot.max(other.hot),
            stall: self.stall.max(other.stall),
            cpu: self.cpu.max(other.cpu),
            reads: self.reads.max(other.reads),
            writes: self.writes.max(other.writes),
        }
    }

    /// Bytes that come back in a second, with scans counting for less.
    pub fn weighted_refaults(&self) -> f64 {
        self.hot + (self.refaults - self.hot).max(0.0) * SCAN_WEIGHT
    }

    /// The same, as a share of the guest's memory.
    fn refault_pressure(&self, held: u64) -> f64 {
        self.weighted_refaults() / held.max(MIN_SCALE) as f64
    }

    pub fn should_slow_down(&self, held: u64) -> bool {
        self.refault_pressure(held) > REFAULT_SLOW_RATE
    }

    /// Why all reclaim should stop, if it should.
    pub fn harm(&self, held: u64) -> Option<Reason> {
        if self.refault_pressure(held) > REFAULT_STOP_RATE {
            Some(Reason::Refaults)
        } else {
            (self.stall > STALL_LIMIT).then_some(Reason::Stall)
        }
    }
}

/// The most refaults that a trim can have caused by itself. A guest with `init_on_alloc` zeroes each page that it
/// allocates for the balloon, which fetches the page from swap. While the balloon is still inflating, some pages
/// have been zeroed but have not reached it yet.
fn zeroed_for_balloon(old: &Observation, new: &Observation, lease: u64) -> u64 {
    let [old, new] =
        [old, new].map(|observation| observation.balloon.map_or(0, |balloon| balloon.actual));
    new.min(lease).saturating_sub(old) + if new < lease { MIN_STEP } else { 0 }
}

/// Follows a guest's counters from one poll to the next.
#[derive(Debug)]
pub(crate) struct Signals {
    window_start: (Duration, Observation),
    last_window: Rates,
    /// Running averages of [`Rates::refaults`] and [`Rates::hot`].
    averages: (f64, f64),
    /// Bytes that have come back, which count for less as they age.
    recent_refaults: f64,
    /// The guest's count of OOM kills at the last two polls, where it gave statistics.
    oom_kills: [Option<u64>; 2],
}

impl Signals {
    pub fn new(now: Duration, observation: &Observation) -> Self {
        Self {
            window_start: (now, *observation),
            last_window: Rates::default(),
            averages: (0.0, 0.0),
            recent_refaults: 0.0,
            oom_kills: [None; 2],
        }
    }

    /// A rising rate shows at once. A falling one shows only after a whole window.
    pub fn update(
        &mut self,
        now: Duration,
        observation: &Observation,
        swap: &Swap,
        lease: u64,
    ) -> Rates {
        self.oom_kills = [
            self.oom_kills[1],
            observation.balloon.map(|balloon| balloon.stats.oom_kills.unwrap_or(0)),
        ];
        let (time, old) = (now.saturating_sub(self.window_start.0), &self.window_start.1);
        let discounted =
            zeroed_for_balloon(old, observation, lease) as f64 / time.max(WINDOW).as_secs_f64();
        let all = Rates::between(old, observation, time, swap);
        let rates = all.discounting(discounted, swap);
        if time >= WINDOW {
            (self.window_start, self.last_window) = ((now, *observation), rates);
            let fading = (-time.div_duration_f64(MIN_COOLDOWN)).exp();
            self.recent_refaults =
                self.recent_refaults * fading + rates.refaults * time.as_secs_f64();
            let weight = time.div_duration_f64(ACTIVITY_WINDOW).min(1.0);
            // These decide a share of the budget, so a guest's balloon must not improve them.
            self.averages.0 += (all.refaults - self.averages.0) * weight;
            self.averages.1 += (all.hot - self.averages.1) * weight;
        }
        rates.max(self.last_window)
    }

    pub fn has_new_oom_kill(&self) -> bool {
        matches!(self.oom_kills, [Some(before), Some(now)] if now > before)
    }

    /// Whether a good part of its memory has come back from swap in the last few minutes.
    pub fn has_refaulted_recently(&self, held: u64) -> bool {
        bytes(self.recent_refaults) >= held / RECENT_REFAULT_DIVISOR
    }

    /// Whether it has been refaulting heavily.
    pub fn is_thrashing(&self, held: u64) -> bool {
        self.averages.0 > REFAULT_STOP_RATE * held.max(MIN_SCALE) as f64
    }

    /// Whether most refaults come too late for the pages to have been worth keeping.
    pub fn is_scanning(&self) -> bool {
        let (refaults, hot) = self.averages;
        hot < refaults * STREAMING_ACTIVATIONS
    }
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the cast saturates, and a fraction of a byte is nothing"
)]
pub(crate) fn bytes(amount: f64) -> u64 {
    amount as u64
}
