//! The trim algorithm, which both `ebb host` and `ebb trim` use.
//!
//! The balloon is inflated in steps. The guest gives up its free memory first, and then its page cache. After
//! each step its statistics are read again, until only a reserve is left available. A last step takes the cache
//! that Linux leaves out of that figure.

use std::time::Duration;

use crate::tuning::*;
use crate::{Balloon, Observation, Reason};

/// A trim in progress.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Inflation {
    /// The balloon's target.
    pub lease: u64,
    pub started: Duration,
    /// What the balloon held at the last poll.
    pub actual: u64,
    /// What it held when it last made progress, and when that was.
    checkpoint: (u64, Duration),
    /// What the guest had in memory and in swap at the start.
    initial_footprint: u64,
    /// What the balloon held at the start, for an operator.
    pub initial_balloon: u64,
    initial_swap_out: u64,
    /// Whether the last step has been started.
    pub is_ending: bool,
}

pub(crate) enum Progress {
    /// The balloon is on its way to the target.
    Inflating,
    /// It has stopped this far short of it.
    Stalled(u64),
    /// It is there, but the step's effect is not known yet.
    Settling,
    /// It is there, and the guest's statistics are from since then.
    Settled,
}

/// How much more the balloon could take. This goes by available memory, since the cache figure includes tmpfs
/// and locked pages.
fn room(observation: &Observation, balloon: &Balloon) -> u64 {
    let outside_balloon = observation.size.saturating_sub(balloon.actual);
    let room = balloon.available().min(outside_balloon).saturating_sub(observation.reserve());
    // All that the balloon takes may be resident, and must not take the guest below its minimum.
    if observation.minimum > 0 {
        room.min(observation.held.saturating_sub(observation.floor()))
    } else {
        room
    }
}

/// What the host holds for the guest, less what the guest is using.
pub(crate) fn unused(observation: &Observation, balloon: &Balloon) -> u64 {
    // Linux leaves its watermarks out of the available memory, though they are free.
    let spare = balloon.available().max(balloon.stats.free_bytes.unwrap_or(0));
    let used = observation.size.saturating_sub(balloon.actual).saturating_sub(spare);
    let footprint = (observation.held + observation.swapped).saturating_sub(observation.lazy);
    footprint.saturating_sub(used).min(spare)
}

/// What the last trim could not take, and the next will not.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Leftover {
    /// This must be tmpfs or locked.
    cache: u64,
    /// See [`unused`]. This is mostly the guest's reserve of free memory.
    unused: u64,
}

impl Leftover {
    pub fn of(observation: &Observation, balloon: &Balloon) -> Self {
        Self { cache: balloon.cache(), unused: unused(observation, balloon) }
    }

    /// The guest may delete from its tmpfs.
    pub fn follow(&mut self, balloon: &Balloon) {
        self.cache = self.cache.min(balloon.cache());
    }
}

/// What a trim could still return to the host.
///
/// [`unused`] alone would miss the last of the cache, because it counts the guest's own reserves as in use.
pub(crate) fn reclaimable(observation: &Observation, balloon: &Balloon, leftover: Leftover) -> u64 {
    unused(observation, balloon)
        .saturating_sub(leftover.unused)
        .max(balloon.cache().saturating_sub(leftover.cache))
        .min(room(observation, balloon))
}

/// About how much page cache a guest can still evict, once its available memory is down to the reserve.
///
/// Linux keeps its free memory at the low watermark by then. It counts as available only half of the cache, or all
/// but that watermark's worth, and takes off the gap to the high watermark, which is about a quarter as large.
fn last_of_cache(balloon: &Balloon) -> Option<u64> {
    let (available, watermark) = (balloon.available(), balloon.stats.free_bytes?);
    Some(
        available
            .saturating_add(available.min(watermark))
            .saturating_add(watermark / 4)
            .min(balloon.cache()),
    )
}

impl Inflation {
    /// A trim that has yet to take its first step.
    pub fn new(now: Duration, observation: &Observation, balloon: &Balloon) -> Self {
        Self {
            lease: 0,
            is_ending: false,
            started: now,
            actual: balloon.actual,
            checkpoint: (balloon.actual, now),
            initial_footprint: observation.held + observation.swapped,
            initial_balloon: balloon.actual,
            initial_swap_out: balloon.swap_out(),
        }
    }

    /// Raises the target by one step, and returns the rise. The step takes `wanted` from the cache, or half of what
    /// is left if that is less.
    pub fn grow(
        &mut self,
        now: Duration,
        observation: &Observation,
        balloon: &Balloon,
        wanted: u64,
    ) -> u64 {
        let room = room(observation, balloon);
        let step = wanted.min(room / 2).max(DEAD_BAND);
        // The guest gives up its free memory before any cache, so that comes on top of the step.
        let amount =
            balloon.available().saturating_sub(balloon.cache()).saturating_add(step).min(room);
        self.raise(now, balloon, amount)
    }

    /// Starts the last step and returns its size, unless it has been taken or would gain too little. It leaves half
    /// of the reserve as cache, so the balloon must be released as soon as it is done.
    pub fn end(
        &mut self,
        now: Duration,
        observation: &Observation,
        balloon: &Balloon,
    ) -> Option<u64> {
        let outside_balloon = observation.size.saturating_sub(balloon.actual);
        let amount = last_of_cache(balloon)?
            .min(outside_balloon / 2)
            .saturating_sub(observation.reserve() / 2);
        let is_at_reserve = room(observation, balloon) < MIN_TRIM_STEP;
        let is_above_minimum =
            observation.minimum == 0 || observation.held >= observation.floor() + amount;
        if self.is_ending || !is_at_reserve || !is_above_minimum || amount < MIN_TRIM_STEP {
            return None;
        }
        self.is_ending = true;
        Some(self.raise(now, balloon, amount))
    }

    fn raise(&mut self, now: Duration, balloon: &Balloon, amount: u64) -> u64 {
        self.lease = (balloon.actual + amount) / MIN_STEP * MIN_STEP;
        (self.actual, self.checkpoint) = (balloon.actual, (balloon.actual, now));
        amount
    }

    /// Unless it `is_urgent`, each step is given a window in which harm could show.
    pub fn progress(&mut self, now: Duration, balloon: &Balloon, is_urgent: bool) -> Progress {
        let before = self.checkpoint.0;
        if balloon.actual > before && balloon.actual >= self.lease.min(before + MIN_STEP) {
            self.checkpoint = (balloon.actual, now);
        }
        self.actual = balloon.actual;
        let unchanged_for = now - self.checkpoint.1;
        match self.lease.saturating_sub(balloon.actual) {
            0 if balloon.stats.age() <= unchanged_for && (is_urgent || unchanged_for >= WINDOW) => {
                Progress::Settled
            }
            0 => Progress::Settling,
            // The size of the last step is only an estimate.
            _ if self.is_ending && unchanged_for >= BUSY_POLL_PERIOD => Progress::Settled,
            shortfall if unchanged_for >= BALLOON_STALL_TIMEOUT => Progress::Stalled(shortfall),
            _ => Progress::Inflating,
        }
    }

    /// How far the guest's memory and swap have fallen since the start.
    pub fn taken(&self, observation: &Observation) -> u64 {
        self.initial_footprint.saturating_sub(observation.held + observation.swapped)
    }

    /// Whether the guest has deflated on OOM, or has eaten into its reserve.
    fn causes_shortage(&self, observation: &Observation, balloon: &Balloon) -> bool {
        balloon.actual < self.actual.min(self.lease)
            || !self.is_ending && balloon.available() < observation.reserve() / 2
    }

    /// Whether the guest is short of memory, or has swapped.
    pub fn causes_distress(&self, observation: &Observation, balloon: &Balloon) -> bool {
        self.causes_shortage(observation, balloon) || balloon.swap_out() > self.initial_swap_out
    }
}

/// A trim that an operator has asked for. It starts at once, and does not back off when the guest reads its files
/// again or swaps.
#[derive(Debug, Default)]
pub struct ManualTrim(Option<Inflation>);

/// What to do next in a [`ManualTrim`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ManualStep {
    /// Hold the balloon at `lease`, and poll again.
    Hold {
        /// The balloon's target.
        lease: u64,
        /// About how much more the balloon will take.
        remaining: u64,
    },
    /// Release the balloon, for this reason.
    Release(Reason),
}

impl ManualTrim {
    /// Decides the next step.
    pub fn step(&mut self, now: Duration, observation: &Observation) -> ManualStep {
        let Some(balloon) = observation.live_balloon() else {
            return ManualStep::Release(
                observation.balloon_obstacle.unwrap_or(Reason::Unresponsive),
            );
        };
        let progress = match &mut self.0 {
            None => Progress::Settled,
            Some(inflation) if inflation.causes_shortage(observation, &balloon) => {
                return ManualStep::Release(Reason::Distress);
            }
            Some(inflation) => inflation.progress(now, &balloon, true),
        };
        let inflation = self.0.get_or_insert_with(|| Inflation::new(now, observation, &balloon));
        match progress {
            Progress::Stalled(_) => return ManualStep::Release(Reason::NoProgress),
            Progress::Settled
                if inflation.is_ending
                    || reclaimable(observation, &balloon, Leftover::default()) < MIN_TRIM_STEP =>
            {
                if inflation.end(now, observation, &balloon).is_none() {
                    return ManualStep::Release(Reason::Done);
                }
            }
            Progress::Settled => {
                inflation.grow(now, observation, &balloon, balloon.cache() / 2);
            }
            Progress::Inflating | Progress::Settling => {}
        }
        ManualStep::Hold { lease: inflation.lease, remaining: room(observation, &balloon) }
    }
}

#[cfg(test)]
mod tests {
    use ebb_stats::GuestStats;

    use super::*;

    /// Trims a guest of 1 GiB that uses 100 MiB, has 400 of cache, swaps a little, and whose balloon holds at most `limit`.
    /// Returns why the trim ended, the MiB that the guest then had available, and the polls that it took.
    fn trim(limit: u64) -> (Reason, u64, u64) {
        let (mut trim, mut actual) = (ManualTrim::default(), 0);
        for poll in 0.. {
            let available = 924 * MIB - actual;
            let cache = available.min(400 * MIB);
            let stats = GuestStats {
                available_bytes: Some(available),
                cache_bytes: Some(cache),
                swap_out_bytes: Some(poll * 4096),
                ..GuestStats::default()
            };
            let balloon = Some(Balloon { actual, stats });
            let observation = Observation {
                size: 1024 * MIB,
                held: 100 * MIB + cache,
                balloon,
                ..Observation::default()
            };
            match trim.step(Duration::from_millis(100 * poll), &observation) {
                ManualStep::Hold { lease, .. } => actual = lease.min(limit),
                ManualStep::Release(reason) => return (reason, available / MIB, poll),
            }
        }
        unreachable!()
    }

    #[test]
    fn a_manual_trim_takes_all_but_the_reserve_in_a_few_steps() {
        let (reason, available, polls) = trim(u64::MAX);
        assert!(
            reason == Reason::Done && (16..24).contains(&available) && polls < 10,
            "{available} {polls}"
        );
    }

    /// Trims a guest that counts its available memory as Linux does, with a low watermark of 55 MiB. It has `tmpfs`,
    /// and 200 MiB of other cache. Returns the MiB that are left of that.
    fn trim_linux(tmpfs: u64) -> u64 {
        let (mut trim, mut actual) = (ManualTrim::default(), 0);
        for poll in 0.. {
            let spare = 924 - tmpfs - actual / MIB;
            let cache = (spare - 55).min(200);
            let stats = GuestStats {
                available_bytes: Some((spare - (cache / 2).min(55)).saturating_sub(66) * MIB),
                free_bytes: Some((spare - cache) * MIB),
                cache_bytes: Some((cache + tmpfs) * MIB),
                ..GuestStats::default()
            };
            let balloon = Some(Balloon { actual, stats });
            let observation = Observation { size: 1024 * MIB, balloon, ..Observation::default() };
            match trim.step(Duration::from_millis(100 * poll), &observation) {
                ManualStep::Hold { lease, .. } => actual = lease,
                ManualStep::Release(Reason::Done) => return cache,
                ManualStep::Release(reason) => panic!("{reason}"),
            }
        }
        unreachable!()
    }

    #[test]
    fn the_last_step_takes_cache_that_linux_does_not_count_as_available_but_no_tmpfs() {
        for tmpfs in [0, 400] {
            assert!((8..=20).contains(&trim_linux(tmpfs)), "{}", trim_linux(tmpfs));
        }
    }

    #[test]
    fn a_manual_trim_gives_up_on_a_balloon_that_stops() {
        assert_eq!(trim(300 * MIB), (Reason::NoProgress, 624, 51));
    }
}
