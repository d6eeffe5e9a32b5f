//! `GET /ebb/v1/host`, on the socket of `ebb host`. Amounts of memory are in bytes.

use serde::{Deserialize, Serialize};

use crate::Status;

/// The state of the host, as reported by `ebb host`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overview {
    /// The limit on all the RAM that the guests cost.
    pub budget_bytes: u64,
    /// The resident memory of all guests and their VMMs.
    pub resident_bytes: u64,
    /// All the RAM that the guests cost, with what they share counted once.
    pub charged_bytes: u64,
    /// Whether the service only logs its decisions (`--dry-run`).
    pub dry_run: bool,
    /// The guests, sorted by name.
    pub guests: Vec<GuestOverview>,
}

/// A guest in an [`Overview`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GuestOverview {
    /// The name of the guest's socket.
    pub name: String,
    /// The estimate of the guest's working set.
    pub working_set_bytes: u64,
    /// The guest's share of the budget, while the budget is tight.
    pub ceiling_bytes: Option<u64>,
    /// The recent rate of refaults from the host's swap, in pages per second.
    pub refaults_per_second: u64,
    /// `working`, `streaming` or `sleeping`.
    #[serde(rename = "habit")]
    pub activity: String,
    /// What the policy last decided.
    pub decision: Option<LastDecision>,
    /// The guest's status at the last poll, unless that poll failed. A sleeping guest is polled
    /// only every 2 minutes.
    pub status: Option<Status>,
    /// What the guest costs the host.
    pub charge: Charge,
    /// Whether a VMM other than ebb runs the guest.
    pub managed: bool,
    /// The ID of the guest's user, if it is a guest of ebb outside the service's runtime folder.
    pub uid: Option<u32>,
}

impl GuestOverview {
    /// Whether the guest has no socket in the service's runtime folder.
    pub fn is_elsewhere(&self) -> bool {
        self.managed || self.uid.is_some()
    }
}

/// What one guest costs its host.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Charge {
    /// The total: the guest's RAM, its VMM, kernel memory, its part of compressed swap, and
    /// `host_cache_bytes`.
    pub charged_bytes: u64,
    /// The host's page cache of the guest's files. An image that several guests use is divided
    /// equally between them.
    pub host_cache_bytes: u64,
    /// The host's page cache of the images that other guests use too, undivided.
    pub shared_bytes: u64,
}

/// A decision in an [`Overview`]. The action and the reason are the labels of the metrics.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastDecision {
    /// What the policy decided to do.
    pub action: String,
    /// Why the policy decided that.
    pub reason: String,
    /// How long ago the decision was made.
    pub age_seconds: u64,
}
