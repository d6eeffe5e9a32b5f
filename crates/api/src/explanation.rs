//! `GET /ebb/v1/guests/{name}/decisions`, on the socket of `ebb host`.

use serde::{Deserialize, Serialize};

/// What the policy has decided about one guest, and why.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// `working`, `streaming` or `sleeping`.
    pub activity: String,
    /// Whether the service only logs its decisions (`--dry-run`).
    pub dry_run: bool,
    /// The figures that decide whether anything is done next, as of the last poll.
    pub checks: Vec<Comparison>,
    /// The recent decisions, oldest first.
    pub decisions: Vec<PastDecision>,
}

/// A decision, or the last of a series with the same action and reason. Those two are the labels of the metrics.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PastDecision {
    /// How long ago it was made.
    pub age_seconds: u64,
    /// The length of the series.
    pub count: u64,
    /// What the policy decided to do.
    pub action: String,
    /// Why it decided that.
    pub reason: String,
    /// How much memory it concerns.
    pub bytes: u64,
    /// What those bytes are: `target`, `step`, `total` or `total held`.
    pub amount: String,
    /// The figure that led to it, unless the reason is a setting or a request.
    pub evidence: Option<Comparison>,
    /// All of that, as the log has it.
    pub text: String,
}

/// A measured value beside its threshold.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Comparison {
    /// What was measured.
    pub measure: String,
    /// `bytes`, `bytes_per_second`, `milliseconds` or `thousandths`.
    pub unit: String,
    /// The measured value.
    pub value: u64,
    /// What the policy compares it with.
    pub threshold: u64,
    /// All of that, for people to read.
    pub text: String,
}
