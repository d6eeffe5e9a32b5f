//! The bodies of ebb's own routes. Amounts of memory are in bytes.

use std::time::Duration;

use ebb_memory::Discards;
use ebb_stats::GuestStats;
use serde::{Deserialize, Serialize};

use crate::Managed;
use crate::firecracker::State;

/// `GET /ebb/v1/guest`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// The guest's name.
    pub name: String,
    /// The VMM's process ID.
    pub pid: u32,
    /// Running or paused.
    pub state: State,
    /// The time since the VMM started.
    pub uptime_seconds: u64,
    /// The number of vCPUs.
    pub cpus: u8,
    /// The configured size.
    pub memory_bytes: u64,
    /// Host memory behind guest RAM, lazily freed included.
    pub resident_bytes: Option<u64>,
    /// The part of the resident memory that the host may drop at no cost.
    pub lazy_free_bytes: Option<u64>,
    /// Whether the VMM can reclaim lazily freed memory on request. Omitted while there is no such
    /// memory.
    pub can_drop_lazy: Option<bool>,
    /// The part of the resident memory that is on huge pages.
    pub huge_page_bytes: Option<u64>,
    /// Guest RAM in the host's swap.
    pub swapped_bytes: Option<u64>,
    /// Guest RAM that is mlocked because it holds the guest's kernel text.
    pub locked_bytes: u64,
    /// The policy does not reclaim below this: the larger of `--min-memory` and the operator's
    /// cgroup protection.
    pub min_memory_bytes: u64,
    /// The guest's weight, relative to other guests, when a tight budget is divided.
    pub weight: u32,
    /// The current lease on the `memory.low` of the guest's cgroup.
    pub protected_bytes: u64,
    /// Bytes read from the guest's disks, or `None` if it has no disks.
    pub disk_read_bytes: Option<u64>,
    /// Bytes written to the guest's disks, or `None` if it has no disks.
    pub disk_written_bytes: Option<u64>,
    /// Whether a disk is waiting for room on the host. `None` for a guest of another VMM.
    pub disk_full: Option<bool>,
    /// Whether the guest is paused only because it is being saved, and will resume after that.
    pub saving: bool,
    /// Whether the guest has been stopped by force, and the VMM is flushing its disks before it
    /// exits. The VMM limits how long that takes.
    pub flushing: bool,
    /// The CPU time that the VMM has spent on answering its API. The service does not count that as
    /// activity of the guest.
    pub api_cpu_ms: u64,
    /// The time since the guest last used its disks, its network, its vsock device or its console.
    pub idle_ms: Option<u64>,
    /// The host's page cache of each of the guest's disks and pmem images, where the kernel can
    /// report that.
    pub images: Vec<CachedImage>,
    /// What `park`, `wake` and fault-around have moved.
    pub paging: PagingStatus,
    /// Counters of discarded and skipped memory, from free page reporting and the balloon.
    pub discards: Discards,
    /// The balloon's state.
    pub balloon: BalloonStatus,
    /// The guest's own statistics, if it has given any.
    pub statistics: Option<GuestStats>,
    /// Whether the guest runs ebb's init, as a guest of `--image` does.
    pub has_init: bool,
    /// The version of the protocol that this init speaks. A clone's is that of its snapshot.
    pub init_version: Option<u32>,
    /// Why an ordinary user's guest could not be given a cgroup of its own, with the remedy.
    pub cgroup_obstacle: Option<String>,
    /// The details of a guest of another VMM, or `None` for a guest of ebb's own.
    pub managed: Option<Managed>,
    /// The pod that the guest runs, if containerd has started it.
    pub pod: Option<Pod>,
}

/// A Kubernetes pod, or else a task of containerd's.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pod {
    /// Its namespace, in Kubernetes or in containerd.
    pub namespace: String,
    /// Its name, or the task's ID.
    pub name: String,
}

impl Status {
    /// The name of the guest's VMM, as `--manage` and the metrics have it.
    pub fn vmm(&self) -> &'static str {
        self.managed.as_ref().map_or("ebb", |managed| managed.vmm.into())
    }
}

/// A disk or a pmem image in a [`Status`]. Guests that share a file give the same device and inode.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct CachedImage {
    /// The number of the device that the file is on.
    pub device: u64,
    /// The file's inode number.
    pub inode: u64,
    /// How much of the file is in the host's page cache.
    pub cached_bytes: u64,
    /// Whether the file is a template. That counts as shared even with one clone, since the next job
    /// starts from it.
    #[serde(default)]
    pub is_template: bool,
}

/// The part of a [`Status`] about moving guest RAM to swap and back.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PagingStatus {
    /// Whether a park, a wake, a page-out or the VMM's own trim is in progress.
    pub busy: bool,
    /// All that has been paged out on request.
    pub paged_out_bytes: u64,
    /// All that has been fetched from swap ahead of the guest's faults.
    pub fetched_bytes: u64,
    /// The time since the last wake, unless the guest has been parked since.
    pub woken_ms_ago: Option<u64>,
}

/// The balloon's part of a [`Status`].
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct BalloonStatus {
    /// The target that the operator set.
    pub operator_bytes: u64,
    /// The effective target: the largest of the operator's value and the live leases.
    pub target_bytes: u64,
    /// The balloon's current size.
    pub actual_bytes: u64,
    /// The features that the guest's driver negotiated, if a driver is running.
    pub driver: Option<Driver>,
}

/// The optional features that a guest's driver uses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Driver {
    /// Free page reporting.
    pub reporting: bool,
    /// Statistics.
    pub statistics: bool,
    /// Deflation when the guest runs out of memory.
    pub deflate_on_oom: bool,
}

/// An amount that expires unless it is renewed: a balloon target for `PUT /ebb/v1/leases/{holder}`,
/// `memory.low` for `PUT /ebb/v1/protection`, and `memory.high` for `PUT /ebb/v1/limit`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lease {
    /// The minimum balloon size, the minimum `memory.low`, or the size that the guest may grow to.
    pub bytes: u64,
    /// The lease's time to live, up to [`Lease::MAX_TTL_MS`].
    pub ttl_ms: u64,
}

impl Lease {
    /// The longest TTL. It bounds how long a lease stays in force after its holder dies.
    pub const MAX_TTL_MS: u64 = 60_000;

    /// Converts a `ttl_ms` to a duration, or says why it is refused.
    pub fn ttl(ttl_ms: u64) -> Result<Duration, String> {
        if ttl_ms > Self::MAX_TTL_MS {
            return Err(format!(
                "ttl_ms is over the limit of {}; renew the lease instead",
                Self::MAX_TTL_MS
            ));
        }
        Ok(Duration::from_millis(ttl_ms))
    }
}

/// `PUT /ebb/v1/fetch-limit`: what the VMM may fetch from swap ahead of the guest's faults.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FetchLimit {
    /// The most to fetch until the limit is set again.
    pub bytes: u64,
    /// Whether a burst of refaults starts a fetch. If not, only a wake does.
    pub on_refault: bool,
    /// The limit's time to live, up to [`Lease::MAX_TTL_MS`].
    pub ttl_ms: u64,
}

/// `PUT /ebb/v1/oom-score`: a lease on the VMM's `oom_score_adj`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OomScore {
    /// From 0 to 1000.
    pub score: u16,
    /// The lease's time to live, up to [`Lease::MAX_TTL_MS`].
    pub ttl_ms: u64,
}

/// `PUT /ebb/v1/drop-behind`: a lease under which a guest's writes do not grow its page cache.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DropBehind {
    /// The lease's time to live, up to [`Lease::MAX_TTL_MS`].
    pub ttl_ms: u64,
}

/// `POST /ebb/v1/stop`.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    /// Stop the guest immediately instead of pressing its power button.
    #[serde(default)]
    pub force: bool,
    /// How long ebb's init gives the job to end before it kills it. The default is 10 s.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grace_ms: Option<u64>,
}

/// How a guest has ended, as `POST /ebb/v1/ending` tells it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ending {
    /// The kind of ending.
    pub kind: EndingKind,
    /// The cause, as a sentence.
    pub message: String,
}

/// The kinds of [`Ending`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndingKind {
    /// The guest powered off or rebooted.
    ShutDown,
    /// The guest reset the machine with nothing on its console, which may hide a panic.
    SilentReset,
    /// ebb ended the guest on request.
    Forced,
    /// The guest's kernel panicked.
    Panicked,
    /// The guest crashed, KVM could not run it, or a disk lacks writes that the guest had made.
    Failed,
}
