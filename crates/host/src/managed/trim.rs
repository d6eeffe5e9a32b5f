//! Decides how to set a balloon for a trim, without ever overwriting a target that the operator has
//! set.
//!
//! Firecracker reports a balloon's target, so any value but ours is the operator's. QEMU reports
//! only the size that the balloon has reached. There the service marks its own targets: each is
//! [`MARK`] above a whole MiB. Linux inflates and deflates a MiB at a time, on OOM too, so every
//! size on the way has the mark as well. A balloon that comes to rest without the mark has been set
//! by someone else. Nothing is written while the balloon is moving.

use std::time::Duration;

use super::client::Balloon;
use super::journal::Change;

const MIB: u64 = 1 << 20;
/// How far above a whole MiB the service's own targets are, where the VMM does not report targets.
const MARK: u64 = 37 * 4096;
/// A marked balloon is inflated by this much at a time, so that it soon comes to rest and can be
/// released.
const STRIDE: u64 = 256 * MIB;
/// A balloon that has kept its size for this long is at rest.
const REST_TIME: Duration = Duration::from_millis(400);
/// If it cannot be decided whose target a balloon follows, as when its driver does not run, a
/// release goes ahead after this long.
const DECISION_TIMEOUT: Duration = Duration::from_secs(15);
/// A guest with less memory available than this may have failed to allocate a whole MiB for its
/// balloon, which loses the mark.
const SHORTAGE: u64 = 64 * MIB;

/// What to do next. Amounts are what the balloon is to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// The balloon has the target that is wanted.
    Nothing,
    /// Read the balloon again soon.
    Wait,
    /// Write a new target.
    Set(Change),
    /// The operator has set a target, which replaces the service's. Forget the change.
    Yield,
}

/// Whether the service may write a balloon's target.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Decision {
    /// The target is the service's own, or one of the operator's that is known and can be restored.
    MayWrite,
    /// The operator has replaced the service's target.
    Overridden,
    /// The balloon does not show yet whose target it follows.
    Undecided,
}

/// What has been seen of one balloon.
#[derive(Default)]
pub(super) struct TrimState {
    /// The balloon's size, and since when it has had that size.
    seen: Option<(u64, Duration)>,
    /// Since when a write has been waiting for a [`Decision`].
    waiting_since: Option<Duration>,
    /// The last of our targets that the balloon has reached.
    reached: Option<u64>,
    /// The operator's target, as far as it is known.
    pub operator_target: u64,
}

impl TrimState {
    /// Returns what to do after a reading of the balloon. `change` is the service's present change
    /// to its target, and `wanted` is the least that the balloon should hold.
    pub fn step(
        &mut self,
        now: Duration,
        balloon: &Balloon,
        change: Option<Change>,
        wanted: u64,
    ) -> Step {
        let decision = self.decide(now, balloon, change);
        if decision == Decision::Overridden {
            self.operator_target = balloon.target.unwrap_or(balloon.actual);
            self.waiting_since = None;
            return Step::Yield;
        }
        if let Some(change) = change {
            self.operator_target = change.original;
        }

        let target = self.next_target(balloon, change, wanted);
        let is_release = target == self.operator_target;
        let is_done = match change {
            Some(change) => change.is_confirmed() && change.written == target && !is_release,
            None => is_release,
        };
        if is_done {
            self.waiting_since = None;
            return Step::Nothing;
        }
        let mut is_overdue = || now >= *self.waiting_since.get_or_insert(now) + DECISION_TIMEOUT;
        if decision == Decision::MayWrite || (is_release && is_overdue()) {
            self.waiting_since = None;
            self.reached = None;
            // A rest says something about this target only if it began after the write.
            self.seen = None;
            Step::Set(Change::after(change, self.operator_target, target))
        } else {
            Step::Wait
        }
    }

    /// Records a reading of the balloon, and works out whose target it follows.
    fn decide(&mut self, now: Duration, balloon: &Balloon, change: Option<Change>) -> Decision {
        let actual = balloon.actual;
        let since = self.seen.filter(|&(size, _)| size == actual).map_or(now, |(_, since)| since);
        self.seen = Some((actual, since));
        let rested = now - since;
        match (change, balloon.target) {
            (Some(change), Some(target)) if change.is_ours(target) => Decision::MayWrite,
            (Some(_), Some(_)) => Decision::Overridden,
            (Some(change), None) if actual == change.written => {
                self.reached = Some(actual);
                Decision::MayWrite
            }
            (Some(change), None) if rested >= REST_TIME => self.infer(balloon, change, rested),
            (Some(_), None) => Decision::Undecided,
            (None, Some(target)) => {
                self.operator_target = target;
                Decision::MayWrite
            }
            // The balloon is still deflating after the last trim.
            (None, None) if actual % MIB == MARK => Decision::Undecided,
            (None, None) => {
                self.operator_target = actual;
                if rested >= REST_TIME { Decision::MayWrite } else { Decision::Undecided }
            }
        }
    }

    /// Decides whether a balloon that rests short of our target, or beyond it, still has that
    /// target.
    fn infer(&self, balloon: &Balloon, change: Change, rested: Duration) -> Decision {
        let actual = balloon.actual;
        if actual % MIB == MARK || change.is_ours(actual) {
            return Decision::MayWrite;
        }
        // Statistics from after the balloon came to rest show that its driver runs. Without them
        // the guest may be rebooting, which empties the balloon but leaves the target alone.
        let fresh = balloon.statistics.filter(|statistics| statistics.age() + REST_TIME <= rested);
        let Some(statistics) = fresh else { return Decision::Undecided };
        let is_short = statistics.available_bytes.is_none_or(|available| available < SHORTAGE);
        let may_be_inflating = self.reached != Some(change.written) && actual < change.written;
        if is_short && may_be_inflating && !actual.is_multiple_of(MIB) {
            Decision::MayWrite
        } else {
            Decision::Overridden
        }
    }

    /// The target to write next, on the way to `wanted`.
    fn next_target(&self, balloon: &Balloon, change: Option<Change>, wanted: u64) -> u64 {
        if wanted <= self.operator_target {
            self.operator_target
        } else if balloon.target.is_some() {
            wanted.next_multiple_of(MIB)
        } else if change.is_none() {
            // The first step takes at most a MiB, and only puts the mark on.
            (balloon.actual + MIB - MARK) / MIB * MIB + MARK
        } else {
            wanted.min(balloon.actual + STRIDE).next_multiple_of(MIB) + MARK
        }
    }
}

#[cfg(test)]
mod tests {
    use ebb_stats::GuestStats;

    use super::*;

    /// A balloon that moves 64 MiB in each 250 ms, as Linux would move it.
    #[derive(Default)]
    struct Rig {
        trim: TrimState,
        change: Option<Change>,
        shows_target: bool,
        is_hung: bool,
        /// How many polls pass after a write before the balloon moves, and how many are left.
        lag: u32,
        lag_left: u32,
        target: u64,
        actual: u64,
        now: Duration,
        has_yielded: bool,
    }

    impl Rig {
        fn run(&mut self, polls: u32, wanted_mib: u64) {
            for _ in 0..polls {
                self.now += Duration::from_millis(250);
                if self.lag_left > 0 {
                    self.lag_left -= 1;
                } else if !self.is_hung {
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
                match self.trim.step(self.now, &balloon, self.change, wanted) {
                    Step::Set(change) => {
                        self.target = change.written;
                        self.lag_left = self.lag;
                        self.change = change.confirmed();
                    }
                    Step::Yield => {
                        self.change = None;
                        self.has_yielded = true;
                    }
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
                assert_eq!((rig.target, rig.trim.operator_target), (operator, operator), "{polls}");
            }
        }
    }

    #[test]
    fn a_balloon_that_is_slow_to_start_is_not_taken_for_the_operators() {
        let mut rig = Rig { lag: 2, ..Rig::default() };
        rig.run(60, 900);
        assert_eq!((rig.actual, rig.has_yielded), (900 * MIB + MARK, false));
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
