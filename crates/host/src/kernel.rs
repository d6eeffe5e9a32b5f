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

    /// The number of its CPUs, and of those that have nothing to do at this moment.
    fn cpus(&self) -> (usize, usize);

    /// The host's memory, as it applies to guests under this cgroup.
    fn memory(&self, common_parent: Option<&Cgroup>) -> Option<HostMemory>;

    /// The host's swap.
    fn swap(&self) -> Swap;

    /// zram's own memory.
    fn pool(&self) -> Pool;

    /// How many processes its OOM killer has ended since it booted.
    fn oom_kills(&self) -> u64;

    /// A handle on a VMM's process.
    fn open(&self, pid: u32) -> io::Result<Arc<dyn Process>>;
}

/// The host's memory at one moment, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostMemory {
    /// `MemTotal`.
    pub total: u64,
    /// `MemAvailable`.
    pub available: u64,
    /// The lowest cgroup limit that all the guests are under.
    pub limit: Option<u64>,
}

/// A VMM's process. A method that returns `None` has found that the process has ended.
#[async_trait]
pub trait Process: Send + Sync {
    /// What its cgroup is charged, or else its resident size. This is the cheapest sign that its memory has changed.
    fn resident(&self) -> Option<u64>;

    /// The CPU time that it has used. This is the cheapest sign that it is at work.
    fn cpu(&self) -> Option<Duration>;

    /// All of its counters.
    fn measure(&self) -> Option<Measurement>;

    /// The cgroup that it was in at the last measurement, which it may share with others.
    fn cgroup(&self) -> Option<Cgroup> {
        None
    }

    /// Moves up to this many of its coldest bytes to swap.
    async fn offload(&self, bytes: u64) -> io::Result<Freed>;

    /// Drops up to this many bytes of page cache from its cgroup.
    async fn drop_cache(&self, bytes: u64) -> io::Result<Freed>;

    /// Whether the OOM killer has ended it, or `None` if it has left no cgroup that says.
    fn was_oom_killed(&self) -> Option<bool> {
        None
    }

    /// Removes what it has left behind, once it has ended.
    fn clean_up(&self) {}
}

/// What reclaim from a cgroup has achieved.
#[derive(Clone, Copy, Debug, Default)]
pub struct Freed {
    /// The memory that it has freed.
    pub bytes: u64,
    /// The CPU time that it took.
    pub cpu: Duration,
}

/// The kernel's figures for one VMM's process at one moment.
#[derive(Clone, Debug, Default)]
pub struct Measurement {
    /// Its anonymous, shared and hugetlb memory. The program's text is left out, since all VMMs share that.
    pub held: u64,
    /// All that the kernel charges to it.
    pub usage: Usage,
    /// The part of its swap that is still in memory, and is not mapped.
    pub swap_cache: u64,
    /// The part of its page cache that some process has mapped.
    pub mapped_cache: u64,
    /// Its refaults since it was first measured. They are estimated where the kernel does not count them.
    pub faults: Faults,
    /// The kernel's own count of its major faults.
    pub major_faults: u64,
    /// The refaults, activations and restores that its cgroup has counted.
    pub workingset: Option<[u64; 3]>,
    /// The time that its cgroup has stalled on memory.
    pub stall: Option<Duration>,
    /// Whether it has a cgroup to itself.
    pub has_own_cgroup: bool,
    /// Why it cannot be offloaded, even if there is swap.
    pub offload_obstacle: Option<Reason>,
    /// What the service has to do without for this guest.
    pub gaps: Vec<Gap>,
}
