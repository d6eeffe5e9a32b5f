//! What the service needs of the host's kernel. None of it waits for a guest or its VMM.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_cgroup::Cgroup;
use ebb_reclaim::{Faults, Reason, Swap};

use crate::{Gap, Pool, Usage};

/// The host's kernel: Linux, or the simulator's model of it.
pub trait Kernel: Send + Sync {
    /// What this host lacks, whichever guests it runs.
    fn gaps(&self) -> Vec<Gap>;

    /// The number of the host's CPUs, and the number of them that are idle at this moment.
    fn cpus(&self) -> (usize, usize);

    /// The host's memory, as it applies to guests under this cgroup.
    fn memory(&self, common_parent: Option<&Cgroup>) -> Option<HostMemory>;

    /// The host's swap.
    fn swap(&self) -> Swap;

    /// The memory that zram takes up.
    fn pool(&self) -> Pool;

    /// How many processes the OOM killer has ended since the host booted.
    fn oom_kills(&self) -> u64;

    /// A handle on a VMM's process.
    fn open(&self, pid: u32) -> io::Result<Arc<dyn Process>>;
}

/// The host's memory at one moment, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostMemory {
    /// `MemTotal`.
    pub total: u64,
    /// `MemAvailable`, or what is left before the kubelet would evict if that is less.
    pub available: u64,
    /// The lowest cgroup limit that all the guests are under.
    pub limit: Option<u64>,
}

/// A VMM's process. A method that returns `None` has found that the process has ended.
#[async_trait]
pub trait Process: Send + Sync {
    /// The `memory.current` of the process's own cgroup, or its resident size if it has none. This
    /// is the cheapest way to notice that its memory has changed.
    fn resident(&self) -> Option<u64>;

    /// The CPU time that the process has used. This is the cheapest way to notice that the guest is
    /// at work.
    fn cpu(&self) -> Option<Duration>;

    /// Reads all of the process's counters.
    fn measure(&self) -> Option<Measurement>;

    /// The cgroup that the process was in at the last measurement, which it may share with others.
    fn cgroup(&self) -> Option<Cgroup> {
        None
    }

    /// Moves up to this many of its coldest bytes to swap.
    async fn offload(&self, bytes: u64) -> io::Result<Freed>;

    /// Drops up to this many bytes of page cache from its cgroup.
    async fn drop_cache(&self, bytes: u64) -> io::Result<Freed>;

    /// Whether the OOM killer has ended the process, or `None` if it has left no cgroup whose
    /// `memory.events` could say.
    fn was_oom_killed(&self) -> Option<bool> {
        None
    }

    /// Removes the cgroup that the process has left behind, once it has ended.
    fn clean_up(&self) {}
}

/// What reclaim from a cgroup has achieved.
#[derive(Clone, Copy, Debug, Default)]
pub struct Freed {
    /// The memory that was freed.
    pub bytes: u64,
    /// The CPU time that the reclaim took.
    pub cpu: Duration,
}

/// The kernel's figures for one VMM's process at one moment.
#[derive(Clone, Debug, Default)]
pub struct Measurement {
    /// The process's anonymous, shared and hugetlb memory. The program's text is left out, because
    /// all VMMs share it.
    pub held: u64,
    /// All that the kernel charges to it.
    pub usage: Usage,
    /// The part of its swap that is still in memory, and is not mapped.
    pub swap_cache: u64,
    /// The part of its page cache that some process has mapped.
    pub mapped_cache: u64,
    /// Its refaults since it was first measured. They are estimated where the kernel does not count
    /// them.
    pub faults: Faults,
    /// The kernel's own count of its major faults.
    pub major_faults: u64,
    /// The refaults, activations and restores that its cgroup has counted.
    pub workingset: Option<[u64; 3]>,
    /// The time that its cgroup has stalled on memory.
    pub stall: Option<Duration>,
    /// Whether it has a cgroup to itself.
    pub has_own_cgroup: bool,
    /// Why the guest cannot be offloaded, even if the host has swap.
    pub offload_obstacle: Option<Reason>,
    /// The part of `held` that no offload can take.
    pub out_of_reach: u64,
    /// What the service has to do without for this guest.
    pub gaps: Vec<Gap>,
}
