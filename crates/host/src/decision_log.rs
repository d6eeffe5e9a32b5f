//! Logs and counts the decisions about one guest, and keeps the recent ones for `ebb why`.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use ebb_api::{LastDecision, Name, PastDecision};
use ebb_reclaim::{Action, Decision, Outcome, Reason};
use ebb_units::Size;

const MAX_ENTRIES: usize = 32;

/// A decision, or the last of a series that had the same action and reason.
struct Entry {
    decision: Decision,
    at: Duration,
    count: u64,
}

/// What all the orders of one action have freed, and the CPU time that they took.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reclaimed {
    pub bytes: u64,
    pub cpu: Duration,
}

/// What has been decided about one guest, and what that has gained.
pub(crate) struct DecisionLog {
    /// The oldest is first.
    recent: VecDeque<Entry>,
    counts: BTreeMap<(Action, Reason), u64>,
    reclaimed: BTreeMap<Action, Reclaimed>,
}

impl Default for DecisionLog {
    /// Prometheus sees no increase in a counter that first appears above 0, so the counters that
    /// alerts use exist from the start.
    fn default() -> Self {
        let back_offs = [Reason::Refaults, Reason::Stall, Reason::DiskReads, Reason::Distress];
        let alerted = back_offs.into_iter().map(|reason| (Action::BackOff, reason)).chain([
            (Action::Protect, Reason::Refaults),
            (Action::Protect, Reason::Stall),
            (Action::Release, Reason::NoProgress),
        ]);
        let reclaiming =
            [Action::DropLazy, Action::Trim, Action::Offload, Action::Park, Action::DropCache];
        Self {
            recent: VecDeque::new(),
            counts: alerted.map(|decision| (decision, 0)).collect(),
            reclaimed: reclaiming.map(|action| (action, Reclaimed::default())).into(),
        }
    }
}

impl DecisionLog {
    /// Counts a decision and logs it. A repeat of the last one is logged at debug level, unless it
    /// is a back-off.
    pub fn record(&mut self, now: Duration, name: &Name, decision: Decision, is_dry_run: bool) {
        *self.counts.entry((decision.action, decision.reason)).or_default() += 1;
        let is_repeat = self.add_to_recent(now, decision);
        let would = if is_dry_run { "would " } else { "" };
        let line = format_args!("{name}: {would}{}", describe(decision));
        let labels: [&str; 2] = [decision.action.into(), decision.reason.into()];
        if is_repeat && decision.action != Action::BackOff {
            tracing::debug!(action = %labels[0], reason = %labels[1], "{line}");
        } else {
            tracing::info!(action = %labels[0], reason = %labels[1], "{line}");
        }
    }

    /// Returns whether the decision repeats the last.
    fn add_to_recent(&mut self, at: Duration, decision: Decision) -> bool {
        let key = |decision: &Decision| (decision.action, decision.reason);
        let repeated = self.recent.pop_back_if(|last| key(&last.decision) == key(&decision));
        if self.recent.len() == MAX_ENTRIES {
            self.recent.pop_front();
        }
        let count = repeated.as_ref().map_or(1, |last| last.count + 1);
        self.recent.push_back(Entry { decision, at, count });
        repeated.is_some()
    }

    /// Adds what an order has freed and cost to its action's totals. All kinds of trim count as
    /// one.
    pub fn add_outcome(&mut self, action: Action, outcome: Outcome) {
        let action = if action.is_trim() { Action::Trim } else { action };
        let total = self.reclaimed.entry(action).or_default();
        total.bytes += outcome.freed;
        total.cpu += outcome.cpu;
    }

    /// The number of decisions, by the labels of their action and reason.
    pub fn counts(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
        self.counts.iter().map(|(&(action, reason), &count)| (action.into(), reason.into(), count))
    }

    /// The totals, by the label of their action.
    pub fn reclaimed(&self) -> impl Iterator<Item = (&'static str, Reclaimed)> {
        self.reclaimed.iter().map(|(&action, &total)| (action.into(), total))
    }

    pub fn last(&self, now: Duration) -> Option<LastDecision> {
        self.recent.back().map(|entry| LastDecision {
            action: <&str>::from(entry.decision.action).into(),
            reason: <&str>::from(entry.decision.reason).into(),
            age_seconds: (now - entry.at).as_secs(),
        })
    }

    /// The recent decisions, oldest first.
    pub fn recent(&self, now: Duration) -> Vec<PastDecision> {
        let report = |&Entry { decision, at, count }: &Entry| PastDecision {
            age_seconds: (now - at).as_secs(),
            count,
            action: <&str>::from(decision.action).into(),
            reason: <&str>::from(decision.reason).into(),
            bytes: decision.bytes,
            price_ms: decision.price.map(millis_per_mib),
            text: describe(decision),
        };
        self.recent.iter().map(report).collect()
    }
}

/// Converts a price from seconds per byte to milliseconds per MiB, which users are shown.
pub(crate) fn millis_per_mib(price: f64) -> f64 {
    price * 1000.0 * Size::mib(1).0 as f64
}

fn describe(Decision { action, reason, bytes, price }: Decision) -> String {
    let price = price.map(|price| format!(" at {:.2} ms per MiB", millis_per_mib(price)));
    format!("{action} ({}{}): {reason}", Size(bytes), price.unwrap_or_default())
}
