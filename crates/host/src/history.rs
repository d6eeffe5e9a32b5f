//! A guest's recent decisions, for the log and for `ebb why`.

use std::collections::VecDeque;
use std::time::Duration;

use ebb_api::PastDecision;
use ebb_reclaim::Decision;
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
            price_ms: decision.price.map(millis_per_mib),
            text: describe(decision),
        };
        self.0.iter().map(report).collect()
    }
}

/// A price in seconds for each byte, in the unit that people are shown.
pub(crate) fn millis_per_mib(price: f64) -> f64 {
    price * 1000.0 * Size::mib(1).0 as f64
}

pub(crate) fn describe(Decision { action, reason, bytes, price }: Decision) -> String {
    let price = price.map(|price| format!(" at {:.2} ms per MiB", millis_per_mib(price)));
    format!("{action} ({}{}): {reason}", Size(bytes), price.unwrap_or_default())
}
