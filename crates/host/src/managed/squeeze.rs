//! Inflating a balloon that an operator may set too, without ever overwriting the operator's target.
//!
//! Firecracker shows a balloon's target, so any value but ours is the operator's. QEMU shows only the size that the
//! balloon has reached. There the service marks its own targets: each is [`MARK`] above a whole MiB. Linux inflates
//! and deflates a MiB at a time, on OOM too, so every size on the way has the mark as well. A balloon that comes to
//! rest without it has been set by someone else. Nothing is written while the balloon is moving.

use std::time::Duration;

use super::journal::Change;
use super::monitor::Balloon;

const MIB: u64 = 1 << 20;
const MARK: u64 = 37 * 4096;
/// A marked balloon is inflated by this much at a time, so that it soon comes to rest and can be released.
const STRIDE: u64 = 256 * MIB;
/// A balloon that has kept its size for this long is at rest.
const REST_TIME: Duration = Duration::from_millis(400);
/// A balloon that has shown neither whose target it follows, nor that its driver runs, is released after this long.
const VERDICT_TIMEOUT: Duration = Duration::from_secs(15);
/// A guest that has less available may have failed to allocate a whole MiB for its balloon, which loses the mark.
const SHORTAGE: u64 = 64 * MIB;

/// What to do next. Amounts are what the balloon is to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    Nothing,
    /// Read the balloon again soon.
    Wait,
    Set(Change),
    /// The operator has set a target, so the service's change is no more.
    Yield,
}

/// What has been seen of one balloon.
#[derive(Default)]
pub(super) struct Squeeze {
    /// Its size, and since when it has had that.
    seen: Option<(u64, Duration)>,
    /// Since when a write has been waiting for a verdict.
    waiting_since: Option<Duration>,
    /// The last of our targets that it has reached.
    reached: Option<u64>,
    /// The operator's target, as far as it is known.
    pub operator: u64,
}

impl Squeeze {
    /// `change` is the service's own, and `wanted` the least that the balloon should hold.
    pub fn step(
        &mut self,
        now: Duration,
        balloon: &Balloon,
        change: Option<Change>,
        wanted: u64,
    ) -> Step {
        let (actual, since) =
            self.seen.filter(|&(size, _)| size == balloon.actual).unwrap_or((balloon.actual, now));
        self.seen = Some((actual, since));
        let rested = now - since;
        let is_marked = actual % MIB == MARK;
        let is_ours = match (change, balloon.target) {
            (Some(change), Some(target)) => Some(change.explains(target)),
            (Some(change), None) if actual == change.written => {
                self.reached = Some(actual);
                Some(true)
            }
            (Some(change), None) if rested >= REST_TIME => self.infer(balloon, change, rested),
            (Some(_), None) => None,
            (None, Some(target)) => {
                self.operator = target;
                Some(true)
            }
            // It is still on its way down from the last squeeze.
            (None, None) if is_marked => None,
            (None, None) => {
                self.operator = actual;
                (rested >= REST_TIME).then_some(true)
            }
        };
        if is_ours == Some(false) {
            self.operator = balloon.target.unwrap_or(actual);
            self.waiting_since = None;
            return Step::Yield;
        }
        self.operator = change.map_or(self.operator, |change| change.original);

        let target = match balloon.target {
            _ if wanted <= self.operator => self.operator,
            Some(_) => wanted.next_multiple_of(MIB),
            // The first step takes less than a MiB, and only puts the mark on.
            None if change.is_none() => (actual + MIB - MARK) / MIB * MIB + MARK,
            None => wanted.min(actual + STRIDE).next_multiple_of(MIB) + MARK,
        };
        let is_done = match change {
            Some(change) => {
                change.is_confirmed() && change.written == target && target != change.original
            }
            None => target == self.operator,
        };
        if is_done || is_ours.is_some() {
            self.waiting_since = None;
        }
        let mut is_overdue = || now >= *self.waiting_since.get_or_insert(now) + VERDICT_TIMEOUT;
        if is_done {
            Step::Nothing
        } else if is_ours.is_some() || target == self.operator && is_overdue() {
            self.waiting_since = None;
            self.reached = None;
            Step::Set(Change::after(change, self.operator, target))
        } else {
            Step::Wait
        }
    }

    /// Whether a balloon that rests short of our target, or beyond it, still has that target.
    fn infer(&self, balloon: &Balloon, change: Change, rested: Duration) -> Option<bool> {
        let actual = balloon.actual;
        if actual % MIB == MARK || change.explains(actual) {
            return Some(true);
        }
        // Otherwise the guest may be booting, with no driver yet.
        let statistics =
            balloon.statistics.filter(|statistics| statistics.age() + REST_TIME <= rested)?;
        let is_short = statistics.available_bytes.is_none_or(|available| available < SHORTAGE);
        let may_be_inflating = self.reached != Some(change.written) && actual < change.written;
        Some(is_short && may_be_inflating && !actual.is_multiple_of(MIB))
    }
}

#[cfg(test)]
mod tests {
    use ebb_stats::GuestStats;

    use super::*;

    /// A balloon that moves 64 MiB in each 250 ms, as Linux would move it.
    #[derive(Default)]
    struct Rig {
        squeeze: Squeeze,
        change: Option<Change>,
        shows_target: bool,
        is_hung: bool,
        target: u64,
        actual: u64,
        now: Duration,
        has_yielded: bool,
    }

    impl Rig {
        fn run(&mut self, polls: u32, wanted_mib: u64) {
            for _ in 0..polls {
                self.now += Duration::from_millis(250);
                if !self.is_hung {
                    self.actual = self
                        .target
                        .clamp(self.actual.saturating_sub(64 * MIB), self.actual + 64 * MIB);
                }
                let statistics = GuestStats {
                    available_bytes: Some(1024 * MIB - self.actual),
                    ..GuestStats::default()
                };
                let balloon = Balloon {
                    actual: self.actual,
                    target: self.shows_target.then_some(self.target),
                    statistics: (!self.is_hung).then_some(statistics),
                    ..Balloon::default()
                };
                let wanted = if self.has_yielded { 0 } else { wanted_mib * MIB };
                match self.squeeze.step(self.now, &balloon, self.change, wanted) {
                    Step::Set(change) => {
                        (self.target, self.change) = (change.written, change.confirmed())
                    }
                    Step::Yield => (self.change, self.has_yielded) = (None, true),
                    Step::Nothing | Step::Wait => {}
                }
            }
        }
    }

    fn rigs(operator: u64) -> [Rig; 2] {
        [false, true].map(|shows_target| Rig {
            shows_target,
            target: operator,
            actual: operator,
            ..Rig::default()
        })
    }

    #[test]
    fn a_release_at_any_moment_brings_back_the_operators_target() {
        for polls in 0..25 {
            for mut rig in rigs(100 * MIB) {
                rig.run(polls, 900);
                rig.run(3, 0);
                rig.run(polls, 800);
                rig.run(40, 0);
                assert_eq!(
                    (rig.target, rig.change, rig.has_yielded),
                    (100 * MIB, None, false),
                    "{polls}"
                );
            }
        }
    }

    #[test]
    fn a_target_that_the_operator_sets_at_any_moment_is_never_overwritten() {
        for (polls, operator) in (5..25)
            .flat_map(|polls| [0, 300 * MIB, 333_336 << 10, 950 * MIB].map(|bytes| (polls, bytes)))
        {
            for mut rig in rigs(100 * MIB) {
                rig.run(polls, 900);
                rig.target = operator;
                rig.run(2, 900);
                rig.run(80, 0);
                assert_eq!((rig.target, rig.squeeze.operator), (operator, operator), "{polls}");
            }
        }
    }

    #[test]
    fn an_odd_target_is_the_operators_even_in_a_guest_that_is_short_of_memory() {
        let [mut rig, _] = rigs(0);
        rig.run(40, 1000);
        rig.target = 990 * MIB + 8192;
        rig.run(40, 0);
        assert_eq!((rig.target, rig.has_yielded), (990 * MIB + 8192, true));
    }

    #[test]
    fn a_balloon_that_deflates_on_oom_or_hangs_or_reboots_is_released() {
        for left in [Some(880 * MIB + MARK), None, Some(0)] {
            let [mut rig, _] = rigs(100 * MIB);
            rig.run(40, 900);
            assert_eq!(rig.actual, 900 * MIB + MARK);
            rig.actual = left.unwrap_or(rig.actual);
            rig.is_hung = true;
            rig.run(if left == Some(0) { 70 } else { 3 }, 0);
            assert_eq!((rig.target, rig.has_yielded), (100 * MIB, false));
        }
    }
}
