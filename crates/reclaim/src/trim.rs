//! Squeezes page cache and unreported free memory out of a guest with its balloon, and lets go again.

use std::time::Duration;

use crate::cooldown::Cooldown;
use crate::signs::Rates;
use crate::tuning::*;
use crate::{Action, Balloon, Observation, Plan, Reason, Surroundings};

#[derive(Debug, Default)]
pub(crate) struct Trim {
    squeeze: Option<Squeeze>,
    /// After a guest could not or would not give more. Not even a tight budget overrides this.
    refused_until: Duration,
    /// After a trim that did harm, or was not worth it.
    rest: Cooldown,
    /// Until when disk reads are blamed on the last trim.
    blamed_until: Duration,
    last_read_at: Duration,
    /// What the last trim left of the cache, which is then tmpfs or locked.
    stubborn_cache: u64,
    /// The last trim took cache that the guest then read again.
    pub is_cache_in_use: bool,
    /// How far the last squeeze fell short of its target.
    pub shortfall: u64,
}

#[derive(Clone, Copy, Debug)]
struct Squeeze {
    lease: u64,
    bite: u64,
    /// What the balloon held at the last look.
    actual: u64,
    /// What it held when it last grew by enough to count, and when that was.
    mark: u64,
    moved_at: Duration,
    /// What the guest had in memory and in swap at the start.
    footprint: u64,
    swap_out: u64,
}

fn reserve(seen: &Observation) -> u64 {
    LEAST_RESERVE.max(seen.size / 100)
}

/// What the balloon could take. Cache includes tmpfs and locked pages, so this goes by what is available.
fn room(seen: &Observation, balloon: &Balloon) -> u64 {
    let unballooned = seen.size.saturating_sub(balloon.actual);
    let room = balloon.available.min(unballooned).saturating_sub(reserve(seen));
    // Any of it may be resident.
    if seen.minimum > 0 { room.min(seen.held.saturating_sub(seen.floor())) } else { room }
}

/// What the host holds for the guest, less what the guest has a use for.
pub(crate) fn gain(seen: &Observation, balloon: &Balloon) -> u64 {
    let used = seen.size.saturating_sub(balloon.actual).saturating_sub(balloon.available);
    let footprint = (seen.held + seen.swapped).saturating_sub(seen.lazy);
    footprint.saturating_sub(used).min(balloon.available)
}

impl Trim {
    /// [`gain`] takes the guest's own reserves for memory in use, and so misses the last of its cache.
    fn prize(&self, seen: &Observation, balloon: &Balloon) -> u64 {
        let cache = balloon.cache.saturating_sub(self.stubborn_cache);
        gain(seen, balloon).max(cache).min(room(seen, balloon))
    }

    pub fn lease(&self) -> u64 {
        self.squeeze.map_or(0, |squeeze| squeeze.lease)
    }

    /// What the squeeze in hand keeps from the guest.
    pub fn taken(&self, seen: &Observation) -> u64 {
        self.squeeze.map_or(0, |squeeze| squeeze.footprint.saturating_sub(seen.held + seen.swapped))
    }

    /// Whether the squeeze in hand has left the guest short.
    pub fn causes_distress(&self, seen: &Observation) -> bool {
        self.squeeze.zip(seen.balloon).is_some_and(|(squeeze, balloon)| {
            let has_deflated = balloon.actual < squeeze.actual.min(squeeze.lease);
            has_deflated
                || balloon.swap_out > squeeze.swap_out
                || balloon.available < reserve(seen) / 2
        })
    }

    /// The lease goes to nothing, whatever the balloon is said to hold.
    pub fn back_off(&mut self, now: Duration, reason: Reason, plan: &mut Plan) {
        if let Some(squeeze) = self.squeeze.take() {
            plan.decide(Action::Release, reason, squeeze.lease);
            self.refused_until = now + AFTER_TRIM;
            if matches!(reason, Reason::Distress | Reason::NoProgress) {
                self.rest.escalate(now);
            }
        }
    }

    /// `is_calm` is whether the guest has neither grown nor hurt for a while. Returns whether a trim is
    /// in hand or about to start.
    pub fn step(
        &mut self,
        now: Duration,
        seen: &Observation,
        rates: &Rates,
        around: &Surroundings,
        is_calm: bool,
        plan: &mut Plan,
    ) -> bool {
        let Some(balloon) = seen.live_balloon() else {
            self.back_off(now, Reason::Unresponsive, plan);
            return false;
        };
        let excess = around.excess(seen);
        let is_reading = rates.reads > READ_TRICKLE;
        if is_reading {
            self.last_read_at = now;
        }
        let is_needed =
            around.ceiling.is_some_and(|ceiling| seen.held + self.taken(seen) > ceiling);
        if is_reading && !is_needed && (self.squeeze.is_some() || now < self.blamed_until) {
            plan.decide(Action::BackOff, Reason::DiskReads, seen.held);
            self.release(Reason::DiskReads, plan);
            (self.blamed_until, self.is_cache_in_use) = (now, true);
            self.rest.escalate(now);
        }

        self.stubborn_cache = self.stubborn_cache.min(balloon.cache);
        let prize = self.prize(seen, &balloon);
        let Some(squeeze) = &mut self.squeeze else {
            let is_idle = is_calm && self.rest.is_over(now) && now >= self.last_read_at + CALM;
            let is_worth_it = prize >= LEAST_TRIM.max(seen.size / TRIM_DIVISOR);
            let is_due = is_worth_it && now >= self.refused_until && (is_idle || excess > 0);
            if !is_worth_it {
                self.shortfall = 0;
            }
            if is_due && balloon.age <= WINDOW {
                self.inflate(now, seen, &balloon, excess, plan);
            }
            return is_due;
        };

        if around.is_dry_run {
            // Nothing more can be learnt from a balloon that was never inflated.
            (self.squeeze, self.refused_until) = (None, now + AFTER_TRIM);
            return false;
        }
        if balloon.actual > squeeze.mark
            && balloon.actual >= squeeze.lease.min(squeeze.mark + LEAST_STEP)
        {
            (squeeze.mark, squeeze.moved_at) = (balloon.actual, now);
        }
        squeeze.actual = balloon.actual;
        let still_for = now - squeeze.moved_at;
        if balloon.actual < squeeze.lease {
            if still_for >= BALLOON_PATIENCE {
                self.shortfall = squeeze.lease - balloon.actual;
                self.back_off(now, Reason::NoProgress, plan);
            }
        } else if let Some(spare) =
            around.ceiling.filter(|_| is_reading).and_then(|ceiling| ceiling.checked_sub(seen.held))
        {
            // The cache is in use, so the guest gets back whatever the budget allows.
            if spare >= DEAD_BAND {
                squeeze.lease = squeeze.lease.saturating_sub(spare);
                plan.decide(Action::Release, Reason::DiskReads, spare);
                self.squeeze.take_if(|squeeze| squeeze.lease == 0);
            }
        } else if balloon.age <= still_for && (still_for >= WINDOW || excess > 0) {
            if prize >= DEAD_BAND {
                self.inflate(now, seen, &balloon, excess, plan);
            } else if excess == 0 {
                self.stubborn_cache = balloon.cache;
                self.finish(now, seen, plan);
            }
        }
        self.squeeze.is_some()
    }

    fn inflate(
        &mut self,
        now: Duration,
        seen: &Observation,
        balloon: &Balloon,
        excess: u64,
        plan: &mut Plan,
    ) {
        let room = room(seen, balloon);
        let doubled = self.squeeze.map_or(0, |squeeze| squeeze.bite * 2);
        let bite = doubled.min(room / BITE_DIVISOR).max(DEAD_BAND).max(excess.min(room / 2));
        // The guest gives its free memory before any cache.
        let amount =
            (balloon.available.saturating_sub(balloon.cache).saturating_add(bite)).min(room);
        let (footprint, swap_out) =
            self.squeeze.map_or((seen.held + seen.swapped, balloon.swap_out), |squeeze| {
                (squeeze.footprint, squeeze.swap_out)
            });
        let lease = (balloon.actual + amount) / LEAST_STEP * LEAST_STEP;
        self.squeeze = Some(Squeeze {
            lease,
            bite,
            actual: balloon.actual,
            mark: balloon.actual,
            moved_at: now,
            footprint,
            swap_out,
        });
        self.shortfall = 0;
        plan.decide(Action::Trim, if excess > 0 { Reason::Budget } else { Reason::Idle }, amount);
    }

    fn finish(&mut self, now: Duration, seen: &Observation, plan: &mut Plan) {
        if self.taken(seen) >= LEAST_TRIM / 2 {
            // A guest that reads its files again soon keeps the longer rest that it has earned.
            if !std::mem::take(&mut self.is_cache_in_use) {
                self.rest.forgive();
            }
            self.rest.pause(now, AFTER_TRIM);
        } else {
            self.rest.escalate(now);
        }
        self.blamed_until = now + AFTER_TRIM;
        self.release(Reason::Done, plan);
    }

    fn release(&mut self, reason: Reason, plan: &mut Plan) {
        if let Some(squeeze) = self.squeeze.take() {
            plan.decide(Action::Release, reason, squeeze.lease);
        }
    }
}
