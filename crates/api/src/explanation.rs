//! `GET /ebb/v1/guests/{name}/decisions`, on the socket of `ebb host`.

use serde::{Deserialize, Serialize};

/// What the host needs, what one guest offers, and what the policy has decided about it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    /// `working`, `streaming` or `sleeping`.
    pub activity: String,
    /// The time since the guest last used its CPU or its devices.
    pub idle_seconds: u64,
    /// Whether the service only logs its decisions (`--dry-run`).
    pub dry_run: bool,
    /// What the guest has been granted, if its user's limits have cut what it asks for.
    pub granted: Option<Granted>,
    /// The host's need.
    pub need: HostNeed,
    /// The guest's offers, cheapest first.
    pub offers: Vec<PricedOffer>,
    /// The recent decisions, oldest first.
    pub decisions: Vec<PastDecision>,
}

/// The settings with which the service counts a guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Granted {
    /// The guest's weight.
    pub weight: u32,
    /// The guest's minimum.
    pub min_memory_bytes: u64,
}

/// How much memory the host wants back.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct HostNeed {
    /// What the guests may cost: the budget less its reserve, or their cgroup's limit if that is
    /// lower.
    pub capacity_bytes: u64,
    /// What the guests cost, without the shared cache that is left to the kernel.
    pub charged_bytes: u64,
    /// What the host wants free for the next jobs.
    pub headroom_bytes: u64,
    /// What has to be reclaimed to free the headroom.
    pub need_bytes: u64,
    /// The part of the need that is reclaimed at any price, to keep the budget.
    pub deficit_bytes: u64,
}

/// One way in which a guest could give memory. Prices are for each MiB that the host gains.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PricedOffer {
    /// The label of the action in the metrics.
    pub action: String,
    /// What the guest would lose.
    pub bytes: u64,
    /// The CPU time to take the memory, plus the time that the guest will probably spend to get it
    /// back.
    pub price_ms: f64,
    /// The part of the price that is the CPU time to take the memory.
    pub cpu_ms: f64,
    /// The chance that the guest needs the memory again soon, from 0 to 1.
    pub chance: f64,
    /// Whether the offer may be taken for headroom, and not only to keep the budget.
    pub for_headroom: bool,
}

/// A decision, or the last of a series with the same action and reason. The action and the reason
/// are the labels of the metrics.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PastDecision {
    /// How long ago the decision was made.
    pub age_seconds: u64,
    /// The number of decisions in the series.
    pub count: u64,
    /// What the policy decided to do.
    pub action: String,
    /// Why the policy decided that.
    pub reason: String,
    /// How much memory the decision concerns.
    pub bytes: u64,
    /// For an offer that was taken, its price for each MiB.
    pub price_ms: Option<f64>,
    /// The decision as a sentence, in the words of the service's log.
    pub text: String,
}
