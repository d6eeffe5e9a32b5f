//! A guest's recent decisions, for the log and for `ebb why`.

use std::collections::VecDeque;
use std::time::Duration;

use ebb_api::{Comparison, PastDecision};
use ebb_reclaim::{Decision, Evidence, Unit};
use ebb_units::Size;

const MAX_ENTRIES: usize = 32;

/// A decision, or the last of a series that had the same action and reason.
struct Entry {
    decision: Decision,
    at: Duration,
    count: u64,
}

#[derive(Default)]
pub(crate) struct History(VecDeque<Entry>);

impl History {
    /// Returns whether the decision repeats the last.
    pub fn record(&mut self, at: Duration, decision: Decision) -> bool {
        let key = |decision: &Decision| (decision.action, decision.reason);
        let repeated = self.0.pop_back_if(|last| key(&last.decision) == key(&decision));
        if self.0.len() == MAX_ENTRIES {
            self.0.pop_front();
        }
        self.0.push_back(Entry {
            decision,
            at,
            count: repeated.as_ref().map_or(1, |last| last.count + 1),
        });
        repeated.is_some()
    }

    pub fn last(&self) -> Option<(Decision, Duration)> {
        self.0.back().map(|entry| (entry.decision, entry.at))
    }

    /// Oldest first.
    pub fn report(&self, now: Duration) -> Vec<PastDecision> {
        let report = |&Entry { decision, at, count }: &Entry| PastDecision {
            age_seconds: (now - at).as_secs(),
            count,
            action: <&str>::from(decision.action).into(),
            reason: <&str>::from(decision.reason).into(),
            bytes: decision.bytes,
            amount: <&str>::from(decision.amount).into(),
            evidence: decision.evidence.map(comparison),
            text: describe(decision),
        };
        self.0.iter().map(report).collect()
    }
}

pub(crate) fn describe(decision: Decision) -> String {
    let Decision { action, reason, bytes, amount, evidence } = decision;
    let evidence =
        evidence.map(|evidence| format!(" ({})", comparison(evidence).text)).unwrap_or_default();
    format!("{action} ({} {}): {reason}{evidence}", <&str>::from(amount), Size(bytes))
}

pub(crate) fn comparison(evidence: Evidence) -> Comparison {
    let (Evidence { measure, value, threshold }, unit) = (evidence, evidence.measure.unit());
    let show = |figure: u64| match unit {
        Unit::Bytes => Size(figure).to_string(),
        Unit::BytesPerSecond => format!("{}/s", Size(figure)),
        Unit::Milliseconds if threshold < 1000 => format!("{figure} ms"),
        Unit::Milliseconds => format!("{} s", figure / 1000),
        Unit::Thousandths => format!("{}.{}%", figure / 10, figure % 10),
    };
    Comparison {
        measure: <&str>::from(measure).into(),
        unit: <&str>::from(unit).into(),
        value,
        threshold,
        text: format!("{measure}: {}, threshold {}", show(value), show(threshold)),
    }
}
