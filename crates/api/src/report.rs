//! The state of `ebb host` at one moment, from which both the metrics and the [`Overview`] are
//! built. Amounts of memory are in bytes, and `None` means unknown.

use std::time::Duration;

use crate::{Charge, GuestOverview, HostNeed, LastDecision, Overview, Status, VmmKind};

/// The host as a whole.
#[derive(Clone, Debug, Default)]
pub struct HostReport {
    /// The limit on all the RAM that the guests cost.
    pub budget: u64,
    /// The resident memory of all guests and their VMMs.
    pub resident: u64,
    /// All the RAM that the guests cost, with what they share counted once.
    pub charged: u64,
    /// What the host wants back.
    pub need: HostNeed,
    /// The CPU seconds that each action has been measured to take for each byte.
    pub costs: Vec<(&'static str, f64)>,
    /// The number of guests that the host's OOM killer has ended.
    pub oom_killed: u64,
    /// The sum of the guests' minimums.
    pub minimums: u64,
    /// The sum of the guests' sizes.
    pub configured: u64,
    /// The host's memory, or the limit that its guests share if that is lower.
    pub memory: u64,
    /// The size of the host's swap.
    pub swap: u64,
    /// The unused part of the host's swap.
    pub swap_free: u64,
    /// Whether the service only reports what it would do.
    pub is_dry_run: bool,
    /// The guests, in order of name.
    pub guests: Vec<GuestReport>,
}

/// The service's measurements and decisions for one guest.
#[derive(Clone, Debug, Default)]
pub struct GuestReport {
    /// The name of the guest's socket.
    pub name: String,
    /// The guest's VMM, unless that is ebb.
    pub vmm: Option<VmmKind>,
    /// The ID of the guest's user, if it is a guest of ebb outside the service's runtime folder.
    pub uid: Option<u32>,
    /// The VMM's reply to the last poll, or `None` if that poll failed.
    pub status: Option<Status>,
    /// What the guest costs the host.
    pub charge: Charge,
    /// The refaults, activations and restores of anonymous pages in the guest's cgroup, in that
    /// order.
    pub workingset: Option<[u64; 3]>,
    /// The total memory stall time (PSI) of the guest's cgroup.
    pub stall: Option<Duration>,
    /// The total time that the guest has waited for memory to come back, including what PSI misses.
    pub estimated_stall: Duration,
    /// The major faults of the guest's cgroup, or else of its VMM's process.
    pub major_faults: u64,
    /// The recent rate of refaults from the host's swap, in pages per second.
    pub refault_rate: u64,
    /// The estimate of the guest's working set.
    pub working_set: u64,
    /// `working`, `streaming` or `sleeping`.
    pub activity: &'static str,
    /// The guest's share of the budget, while the budget is tight.
    pub ceiling: Option<u64>,
    /// The lease on the guest's `memory.low`.
    pub protected: u64,
    /// About how much a trim would return to the host.
    pub trimmable: Option<u64>,
    /// About how much a park would then move to swap.
    pub parkable: u64,
    /// How far the guest's balloon fell short of the policy's last target.
    pub shortfall: u64,
    /// The policy's most recent decision.
    pub last_decision: Option<LastDecision>,
    /// The number of decisions, by action and reason.
    pub decisions: Vec<(&'static str, &'static str, u64)>,
    /// The host memory that each action has freed, and the CPU time that it has taken.
    pub reclaimed: Vec<(&'static str, u64, Duration)>,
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
            status: guest.status,
            charge: guest.charge,
            managed: guest.vmm.is_some(),
            uid: guest.uid,
        });
        Self {
            budget_bytes: host.budget,
            resident_bytes: host.resident,
            charged_bytes: host.charged,
            dry_run: host.is_dry_run,
            guests: guests.collect(),
        }
    }
}
