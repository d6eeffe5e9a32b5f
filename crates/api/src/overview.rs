//! `GET /ebb/v1/host`, on the socket of `ebb host`. Amounts of memory are in bytes.

use serde::{Deserialize, Serialize};

/// The host, as its service sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// What the guests may hold together.
    pub budget_bytes: u64,
    /// What they and their monitors hold.
    pub resident_bytes: u64,
    /// Whether the service only reports.
    pub dry_run: bool,
    /// In order of name.
    pub guests: Vec<Watched>,
}

/// A guest in an [`Overview`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Watched {
    /// Its name.
    pub name: String,
    /// The estimate of its working set.
    pub working_set_bytes: u64,
    /// Its share of a tight budget.
    pub ceiling_bytes: Option<u64>,
    /// Pages that have come back from the host's swap in a second, lately.
    pub refaults_per_second: u64,
    /// `working`, `streaming` or `sleeping`.
    pub habit: String,
    /// What the policy last decided.
    pub decision: Option<LastDecision>,
}

/// A decision in an [`Overview`]. The action and the reason are the labels of the metrics.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastDecision {
    /// What.
    pub action: String,
    /// Why.
    pub reason: String,
    /// How long ago.
    pub age_seconds: u64,
}
