//! When a reporting pass starts, and how much memory it covers.

use core::time::Duration;

use crate::allocator::isolate::{Scope, Signals};

/// When free blocks are reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pacing {
    /// Everything is reported as soon as the allocator has been quiet for 50 ms. That delay
    /// doubles, up to 3.2 s, while reported blocks are being reallocated straight away. An
    /// allocator that is never quiet reports only the memory that it has not needed for 4 s.
    #[default]
    Adaptive,
    /// As in Linux: a pass runs 2 s after it is requested, and covers a sixteenth of each list.
    Linux,
}

const LINUX_DELAY: Duration = Duration::from_secs(2);
const MIN_QUIET: Duration = Duration::from_millis(50);
const MAX_QUIET: Duration = Duration::from_millis(3200);
const SURPLUS_PERIOD: Duration = Duration::from_secs(4);
/// A pass was wasted if a quarter of its pages are allocated again within this time.
const REUSE_WINDOW: Duration = Duration::from_secs(1);
/// The quiet period returns to its minimum after this long without a pass.
const BACKOFF_RESET: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Start(Scope),
    /// Decide again at this time, or when the allocator needs a poll.
    Wait(Option<Duration>),
    /// Reset the allocator's surplus measurement, then decide again.
    ResetSurplus,
}

/// Tracks whether the pages of a finished pass are reused soon enough to make it wasted.
#[derive(Clone, Copy)]
struct ReuseCheck {
    until: Duration,
    /// The pass was wasted if [`Signals::reused`] reaches this value before `until`.
    wasted_at: u64,
}

pub(super) struct Pacer {
    pacing: Pacing,
    /// How long the allocator must be quiet before a pass covers everything.
    quiet: Duration,
    /// When `quiet` was last adjusted.
    adjusted_at: Duration,
    /// When reportable blocks started waiting for a pass.
    requested_at: Option<Duration>,
    /// The allocator's activity counter, as last seen.
    activity: u64,
    /// When the counter was first seen at that value.
    active_at: Duration,
    reuse_check: Option<ReuseCheck>,
}

impl Pacer {
    pub fn new(pacing: Pacing) -> Self {
        Self {
            pacing,
            quiet: MIN_QUIET,
            adjusted_at: Duration::ZERO,
            requested_at: None,
            activity: u64::MAX,
            active_at: Duration::ZERO,
            reuse_check: None,
        }
    }

    pub fn decide(&mut self, now: Duration, signals: Signals) -> Decision {
        self.adjust_quiet_period(now, signals);
        if self.activity != signals.activity {
            self.activity = signals.activity;
            self.active_at = now;
        }
        let check_ends = self.reuse_check.map(|reuse_check| reuse_check.until);
        let Some(since) = self.requested_at else {
            if !signals.can_report {
                return Decision::Wait(check_ends);
            }
            self.requested_at = Some(now);
            return Decision::ResetSurplus;
        };

        // Blocks that return from the device without being marked as reported do not count as
        // activity. The minimum delay keeps them from starting back-to-back passes.
        let quiet_at = (self.active_at + self.quiet).max(since + MIN_QUIET);
        let (due, scope) = match self.pacing {
            Pacing::Linux => (since + LINUX_DELAY, Scope::Sixteenth),
            Pacing::Adaptive if now >= quiet_at || quiet_at <= since + SURPLUS_PERIOD => {
                (quiet_at, Scope::Everything)
            }
            Pacing::Adaptive => (since + SURPLUS_PERIOD, Scope::Surplus(signals.surplus)),
        };
        if now < due {
            // Activity is timestamped when it is polled, so poll several times during a long wait.
            // Otherwise activity at the start of the wait would be seen only at its end, and
            // restart it.
            let sample = (self.pacing == Pacing::Adaptive).then_some(now + self.quiet / 4);
            return Decision::Wait(super::earliest([Some(due), sample, check_ends]));
        }
        self.requested_at = None;
        if signals.can_report { Decision::Start(scope) } else { Decision::Wait(check_ends) }
    }

    /// Starts to check whether a pass of `pages` was wasted. `reused` is the value of
    /// [`Signals::reused`] when the pass began.
    pub fn pass_ended(&mut self, now: Duration, pages: u64, reused: u64) {
        if self.pacing == Pacing::Adaptive && pages > 0 {
            self.reuse_check = Some(ReuseCheck {
                until: now + REUSE_WINDOW,
                wasted_at: reused + pages.div_ceil(4),
            });
        }
    }

    /// Doubles the quiet period after a wasted pass, and halves it after a useful one.
    fn adjust_quiet_period(&mut self, now: Duration, signals: Signals) {
        let is_wasted = self.reuse_check.is_some_and(|check| signals.reused >= check.wasted_at);
        let is_over = self.reuse_check.is_some_and(|check| now >= check.until);
        let backoff_expired =
            self.requested_at.is_none() && now >= self.adjusted_at + BACKOFF_RESET;
        self.quiet = if is_wasted {
            MAX_QUIET.min(self.quiet * 2)
        } else if is_over {
            MIN_QUIET.max(self.quiet / 2)
        } else if backoff_expired && self.reuse_check.is_none() {
            MIN_QUIET
        } else {
            return;
        };
        self.reuse_check = None;
        self.adjusted_at = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAITING: Signals = Signals { can_report: true, activity: 0, reused: 0, surplus: 0 };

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
                Decision::ResetSurplus => {}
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
    fn the_wait_grows_while_reported_pages_are_reused_and_shrinks_when_they_are_not() {
        let mut pacer = Pacer::new(Pacing::Adaptive);
        let mut now = Duration::ZERO;
        let mut reused = 0;
        let mut round = |reused_pages: u64| {
            let (start, _) = next_pass(&mut pacer, now, |_| Signals {
                reused,
                activity: now.as_secs(),
                ..WAITING
            });
            let waited = start - now;
            pacer.pass_ended(start, 100, reused);
            reused += reused_pages;
            now = start + REUSE_WINDOW;
            waited.as_millis()
        };
        let waits = [100, 100, 100, 100, 100, 100, 100, 0, 10, 0].map(&mut round);
        assert_eq!(waits, [50, 100, 200, 400, 800, 1600, 3200, 3200, 1600, 800]);
    }

    #[test]
    fn a_long_wait_runs_from_the_last_activity_and_resets_after_an_idle_period() {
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
