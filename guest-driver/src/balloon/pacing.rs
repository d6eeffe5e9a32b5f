//! When a reporting pass starts, and how much it takes on.

use core::time::Duration;

use crate::allocator::lend::{Scope, Signals};

/// When free blocks are reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pacing {
    /// Everything is reported as soon as the allocator has been quiet for 50 ms. That wait doubles,
    /// up to 3.2 s, while reported blocks are being taken straight back. An allocator that is never
    /// quiet reports only what it has not needed for 4 s.
    #[default]
    Adaptive,
    /// As in Linux: a pass runs 2 s after it is asked for, and covers a sixteenth of each list.
    Linux,
}

const LINUX_DELAY: Duration = Duration::from_secs(2);
const MIN_QUIET: Duration = Duration::from_millis(50);
const MAX_QUIET: Duration = Duration::from_millis(3200);
const SURPLUS_PERIOD: Duration = Duration::from_secs(4);
/// A pass was wasted if a quarter of its pages are allocated again within this time.
const TRIAL: Duration = Duration::from_secs(1);

/// A back-off is forgotten after this long without a pass.
const MEMORY: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Start(Scope),
    /// Look again at this time, or when the allocator asks.
    Wait(Option<Duration>),
    /// Restart the allocator's surplus watch, then decide again.
    Watch,
}

/// A finished pass whose worth is not yet known.
#[derive(Clone, Copy)]
struct Trial {
    until: Duration,
    wasted_at: u64,
}

pub(super) struct Pacer {
    pacing: Pacing,
    quiet: Duration,
    /// When the wait last changed.
    judged_at: Duration,
    /// Since when reportable blocks have been waiting.
    requested_at: Option<Duration>,
    /// The allocator's count, and when that was first seen.
    activity: (u64, Duration),
    trial: Option<Trial>,
}

impl Pacer {
    pub fn new(pacing: Pacing) -> Self {
        let never = Duration::ZERO;
        Self {
            pacing,
            quiet: MIN_QUIET,
            judged_at: never,
            requested_at: None,
            activity: (u64::MAX, never),
            trial: None,
        }
    }

    pub fn decide(&mut self, now: Duration, signals: Signals) -> Decision {
        self.judge(now, signals);
        if self.activity.0 != signals.activity {
            self.activity = (signals.activity, now);
        }
        let trial_ends = self.trial.map(|trial| trial.until);
        let Some(since) = self.requested_at else {
            if !signals.can_report {
                return Decision::Wait(trial_ends);
            }
            self.requested_at = Some(now);
            return Decision::Watch;
        };

        // Blocks that came back from the device unmarked count as no activity, but must not start
        // pass after pass.
        let quiet_at = (self.activity.1 + self.quiet).max(since + MIN_QUIET);
        let (due, scope) = match self.pacing {
            Pacing::Linux => (since + LINUX_DELAY, Scope::Sixteenth),
            Pacing::Adaptive if now >= quiet_at || quiet_at <= since + SURPLUS_PERIOD => {
                (quiet_at, Scope::Everything)
            }
            Pacing::Adaptive => (since + SURPLUS_PERIOD, Scope::Surplus(signals.surplus)),
        };
        if now < due {
            // Activity is only seen when polled, so a long wait is sampled: otherwise it could
            // start over at its very end, for something that happened at its start.
            let sample = (self.pacing == Pacing::Adaptive).then_some(now + self.quiet / 4);
            return Decision::Wait(super::earliest([Some(due), sample, trial_ends]));
        }
        self.requested_at = None;
        if signals.can_report { Decision::Start(scope) } else { Decision::Wait(trial_ends) }
    }

    /// `retaken` is the allocator's count from when the pass began.
    pub fn pass_ended(&mut self, now: Duration, pages: u64, retaken: u64) {
        if self.pacing == Pacing::Adaptive && pages > 0 {
            self.trial = Some(Trial { until: now + TRIAL, wasted_at: retaken + pages.div_ceil(4) });
        }
    }

    fn judge(&mut self, now: Duration, signals: Signals) {
        let (is_wasted, is_over) = match self.trial {
            Some(trial) => (signals.retaken >= trial.wasted_at, now >= trial.until),
            None => (false, false),
        };
        let is_forgotten = self.requested_at.is_none() && now >= self.judged_at + MEMORY;
        self.quiet = if is_wasted {
            MAX_QUIET.min(self.quiet * 2)
        } else if is_over {
            MIN_QUIET.max(self.quiet / 2)
        } else if is_forgotten && self.trial.is_none() {
            MIN_QUIET
        } else {
            return;
        };
        (self.trial, self.judged_at) = (None, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAITING: Signals = Signals { can_report: true, activity: 0, retaken: 0, surplus: 0 };

    /// Polls whenever asked to, and returns when a pass starts.
    fn next_pass(
        pacer: &mut Pacer,
        mut now: Duration,
        signals: impl Fn(Duration) -> Signals,
    ) -> (Duration, Scope) {
        loop {
            match pacer.decide(now, signals(now)) {
                Decision::Start(scope) => return (now, scope),
                Decision::Wait(until) => now = until.expect("work is waiting"),
                Decision::Watch => {}
            }
        }
    }

    fn busy(now: Duration) -> Signals {
        Signals { activity: now.as_millis().try_into().unwrap(), surplus: 7, ..WAITING }
    }

    #[test]
    fn linux_waits_two_seconds_whatever_the_allocator_does() {
        let pass = next_pass(&mut Pacer::new(Pacing::Linux), Duration::ZERO, busy);
        assert_eq!(pass, (Duration::from_secs(2), Scope::Sixteenth));
    }

    #[test]
    fn adaptive_reports_everything_once_quiet() {
        let pass = next_pass(&mut Pacer::new(Pacing::Adaptive), Duration::ZERO, |_| WAITING);
        assert_eq!(pass, (MIN_QUIET, Scope::Everything));
    }

    #[test]
    fn a_busy_allocator_reports_only_its_surplus() {
        let pass = next_pass(&mut Pacer::new(Pacing::Adaptive), Duration::ZERO, busy);
        assert_eq!(pass, (SURPLUS_PERIOD, Scope::Surplus(7)));
    }

    #[test]
    fn the_wait_grows_while_reports_are_taken_back_and_shrinks_when_they_are_not() {
        let mut pacer = Pacer::new(Pacing::Adaptive);
        let (mut now, mut retaken) = (Duration::ZERO, 0);
        let mut round = |taken_back: u64| {
            let (start, _) = next_pass(&mut pacer, now, |_| Signals {
                retaken,
                activity: now.as_secs(),
                ..WAITING
            });
            let waited = start - now;
            pacer.pass_ended(start, 100, retaken);
            retaken += taken_back;
            now = start + TRIAL;
            waited.as_millis()
        };
        let waits = [100, 100, 100, 100, 100, 100, 100, 0, 10, 0].map(&mut round);
        assert_eq!(waits, [50, 100, 200, 400, 800, 1600, 3200, 3200, 1600, 800]);
    }

    #[test]
    fn a_long_wait_runs_from_the_last_activity_and_is_forgotten_after_a_rest() {
        let mut pacer = Pacer { quiet: MAX_QUIET, ..Pacer::new(Pacing::Adaptive) };
        let stops = Duration::from_secs(3);
        let signals = |now: Duration| busy(now.min(stops));
        let (surplus, _) = next_pass(&mut pacer, Duration::ZERO, signals);
        let (everything, scope) = next_pass(&mut pacer, surplus, signals);
        assert!(
            scope == Scope::Everything && everything <= stops + MAX_QUIET * 5 / 4,
            "{everything:?}"
        );

        let later = Duration::from_secs(3600);
        assert_eq!(next_pass(&mut pacer, later, |_| WAITING).0, later + MIN_QUIET);
    }

    #[test]
    fn nothing_to_report_needs_no_timer() {
        let decision = Pacer::new(Pacing::Adaptive).decide(Duration::ZERO, Signals::default());
        assert_eq!(decision, Decision::Wait(None));
    }
}
