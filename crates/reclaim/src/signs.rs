//! Turns a guest's counters into rates, and those into a verdict.

use std::time::Duration;

use crate::tuning::*;
use crate::{Observation, Reason, Swap};

/// Amounts for each second.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Rates {
    /// Bytes that came back from swap.
    pub refaults: f64,
    /// The part of those that belongs to a working set. MGLRU counts a recent refault as both an
    /// activation and a restore, and the classic LRU as either, so it is the larger of the two.
    pub hot: f64,
    /// Seconds.
    pub stall: f64,
    /// Seconds.
    pub cpu: f64,
    /// Bytes.
    pub reads: f64,
}

impl Rates {
    fn between(old: &Observation, new: &Observation, time: Duration, swap: &Swap) -> Self {
        let seconds = time.max(WINDOW).as_secs_f64();
        let count =
            |read: fn(&Observation) -> u64| read(new).saturating_sub(read(old)) as f64 / seconds;
        let time = |read: fn(&Observation) -> Duration| {
            read(new).saturating_sub(read(old)).as_secs_f64() / seconds
        };
        let hot = count(|seen| seen.faults.activations).max(count(|seen| seen.faults.restores));
        // KVM waits for swap on a disk in a kernel thread, outside the guest's cgroup and its PSI.
        let waits = count(|seen| seen.faults.major) * swap.latency.as_secs_f64();
        Self {
            refaults: count(|seen| seen.faults.refaults) * PAGE as f64,
            hot: hot * PAGE as f64,
            stall: time(|seen| seen.stall).max(waits),
            cpu: time(|seen| seen.cpu),
            reads: count(|seen| seen.disk_reads),
        }
    }

    /// Leaves out up to this many bytes a second of the refaults, and their part of the stall.
    fn excusing(self, most: f64, swap: &Swap) -> Self {
        let excused = self.refaults.min(most);
        let share = if excused > 0.0 { excused / self.refaults } else { 0.0 };
        let longest = excused / PAGE as f64 * (swap.latency + FAULT_TIME).as_secs_f64();
        Self {
            refaults: self.refaults - excused,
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
        }
    }

    /// The share of the guest's memory that comes back in a second, with scans counting for less.
    fn pain(&self, held: u64) -> f64 {
        let scans = (self.refaults - self.hot).max(0.0);
        (self.hot + scans * SCAN_WEIGHT) / held.max(LEAST_SCALE) as f64
    }

    pub fn is_above_trickle(&self, held: u64) -> bool {
        self.pain(held) > TRICKLE
    }

    /// Why all reclaim should stop, if it should.
    pub fn harm(&self, held: u64) -> Option<Reason> {
        if self.pain(held) > FLOOD {
            Some(Reason::Refaults)
        } else {
            (self.stall > STALL_LIMIT).then_some(Reason::Stall)
        }
    }
}

/// The most that our lease can have fetched from swap, since a guest with `init_on_alloc` clears each
/// page that it gives up. While there is more to take, some are cleared but not handed over yet.
fn cleared(old: &Observation, new: &Observation, lease: u64) -> u64 {
    let [old, new] = [old, new].map(|seen| seen.balloon.map_or(0, |balloon| balloon.actual));
    new.min(lease).saturating_sub(old) + if new < lease { LEAST_STEP } else { 0 }
}

/// Follows a guest's counters from one look to the next.
#[derive(Debug)]
pub(crate) struct Signs {
    window_start: (Duration, Observation),
    last_window: Rates,
    /// Running averages of [`Rates::refaults`] and [`Rates::hot`].
    usual: (f64, f64),
    /// Bytes that have come back, which count for less as they age.
    recalled: f64,
}

impl Signs {
    pub fn new(now: Duration, seen: &Observation) -> Self {
        // Nobody is taken for asleep before it has been watched.
        let last_window = Rates { cpu: 1.0, ..Rates::default() };
        Self { window_start: (now, *seen), last_window, usual: (0.0, 0.0), recalled: 0.0 }
    }

    /// A rise shows at once, and a fall only when a whole window has had it.
    pub fn update(&mut self, now: Duration, seen: &Observation, swap: &Swap, lease: u64) -> Rates {
        let (time, old) = (now.saturating_sub(self.window_start.0), &self.window_start.1);
        let excused = cleared(old, seen, lease) as f64 / time.max(WINDOW).as_secs_f64();
        let all = Rates::between(old, seen, time, swap);
        let rates = all.excusing(excused, swap);
        if time >= WINDOW {
            (self.window_start, self.last_window) = ((now, *seen), rates);
            let fading = (-time.div_duration_f64(FIRST_COOLDOWN)).exp();
            self.recalled = self.recalled * fading + rates.refaults * time.as_secs_f64();
            let weight = time.div_duration_f64(HABIT_TIME).min(1.0);
            // These decide a share of the budget, so a guest's balloon must not improve them.
            self.usual.0 += (all.refaults - self.usual.0) * weight;
            self.usual.1 += (all.hot - self.usual.1) * weight;
        }
        rates.max(self.last_window)
    }

    /// Whether a good part of its memory has come back from swap in the last few minutes.
    pub fn has_recalled(&self, held: u64) -> bool {
        bytes(self.recalled) >= held / RECALL_DIVISOR
    }

    /// Whether much keeps coming back.
    pub fn is_thrashing(&self, held: u64) -> bool {
        self.usual.0 > FLOOD * held.max(LEAST_SCALE) as f64
    }

    /// Whether most of what comes back does so too late to have been worth keeping.
    pub fn is_scanning(&self) -> bool {
        let (refaults, hot) = self.usual;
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
