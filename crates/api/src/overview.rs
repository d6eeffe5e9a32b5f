//! `GET /ebb/v1/host`, on the socket of `ebb host`. Amounts of memory are in bytes.

use serde::{Deserialize, Serialize};

use crate::HostReport;

/// The host, as its service sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// What the guests may hold together.
    pub budget_bytes: u64,
    /// What they and their VMMs hold.
    pub resident_bytes: u64,
    /// Whether the service only reports.
    pub dry_run: bool,
    /// In order of name.
    pub guests: Vec<GuestOverview>,
}

/// A guest in an [`Overview`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GuestOverview {
    /// The name of the guest's socket.
    pub name: String,
    /// The estimate of its working set.
    pub working_set_bytes: u64,
    /// Its share of a tight budget.
    pub ceiling_bytes: Option<u64>,
    /// Pages that have come back from the host's swap in a second, lately.
    pub refaults_per_second: u64,
    /// `working`, `streaming` or `sleeping`.
    #[serde(rename = "habit")]
    pub activity: String,
    /// What the policy last decided.
    pub decision: Option<LastDecision>,
}

/// A decision in an [`Overview`]. The action and the reason are the labels of the metrics.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastDecision {
    /// What the policy decided to do.
    pub action: String,
    /// Why it decided that.
    pub reason: String,
    /// How long ago it decided.
    pub age_seconds: u64,
}

impl From<HostReport> for Overview {
    fn from(host: HostReport) -> Self {
        let guests = host.guests.into_iter().map(|guest| GuestOverview {
            name: guest.name,
            working_set_bytes: guest.working_set,
            ceiling_bytes: guest.ceiling,
            refaults_per_second: guest.refault_rate,
            activity: guest.activity.into(),
            decision: guest.last_decision,
        });
        Self {
            budget_bytes: host.budget,
            resident_bytes: host.resident,
            dry_run: host.is_dry_run,
            guests: guests.collect(),
        }
    }
}
