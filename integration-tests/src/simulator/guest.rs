//! The configuration and the workload of a simulated guest.

/// How a guest's balloon driver behaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Driver {
    /// The guest has no driver.
    #[default]
    Absent,
    /// The driver follows its target.
    Honest,
    /// The driver inflates no further than this many MiB.
    StuckAt(u64),
    /// The driver deflates by this many MiB a second.
    SlowToDeflate(u64),
    /// The driver ignores requests to deflate.
    Clinging,
    /// The driver claims a huge cache and ever more OOM kills, and inflates by a MiB a second.
    Lying,
    /// The driver inflates by a MiB a second, without being asked to.
    Eager,
}

/// A guest's configuration and workload, with amounts in MiB. A test may change it between runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Guest {
    /// The configured size of the guest's RAM.
    pub size: u64,
    /// `--min-memory`.
    pub minimum: u64,
    /// `--weight`.
    pub weight: u32,
    /// Anonymous memory.
    pub anonymous: u64,
    /// The part of the anonymous memory that the guest keeps sweeping through, at 100 MiB a second.
    pub hot: u64,
    /// The number of further pages that the guest touches each second, anywhere in its anonymous
    /// memory.
    pub random_touches: u64,
    /// The size of a file that the guest has read into its page cache.
    pub file: u64,
    /// Whether the guest reads that file again each second.
    pub rereads: bool,
    /// Memory that counts as cache, but cannot be dropped.
    pub tmpfs: u64,
    /// Lazily freed memory.
    pub lazy: u64,
    /// What the guest's VMM holds for itself.
    pub overhead: u64,
    /// Anonymous memory that the host's kernel cannot evict.
    pub locked: u64,
    /// The percentage of a CPU that the guest uses. The default is 100 if it sweeps or rereads, and
    /// otherwise 0.
    pub cpu: Option<u64>,
    /// The seconds between two scrapes of the guest's VMM, or 0 for none. Each scrape takes a fifth
    /// of a second of the VMM's CPU time.
    pub scrape_period: u64,
    /// What the guest writes to its disk each second.
    pub writes: u64,
    /// The seconds between two requests over the guest's network, or 0 for none.
    pub request_period: u64,
    /// The host's page cache of an image. All the guests that set this share one image, and the
    /// first of them is charged for it.
    pub image: u64,
    /// Whether the guest lacks a cgroup of its own, so that the service cannot move it to swap.
    pub has_no_cgroup: bool,
    /// The ID of the guest's user, unless that is the operator.
    pub user: Option<u32>,
    /// Whether the guest's OOM killer ends a process every second.
    pub is_crash_looping: bool,
    /// Whether the guest runs ebb's init.
    pub has_init: bool,
    /// How the guest's balloon driver behaves.
    pub driver: Driver,
}

/// A job, with amounts in MiB.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The seconds of CPU time that the job needs if it takes no faults.
    pub work: f64,
    /// The memory that the job allocates, and frees at its end.
    pub fresh: u64,
    /// How much of the guest's existing anonymous memory the job touches, such as the kernel's.
    pub reused: u64,
}

impl Job {
    /// The job of the `fleet` scenario.
    pub const CI: Self = Self { work: 1.01, fresh: 128, reused: 12 };
}
