//! What a simulated guest is and does.

/// How a guest's balloon driver behaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Driver {
    /// There is none.
    #[default]
    Absent,
    /// It follows its target.
    Honest,
    /// It inflates no further than this many MiB.
    StuckAt(u64),
    /// It deflates by this many MiB a second.
    SlowToDeflate(u64),
    /// It never deflates when it is told to.
    Clinging,
    /// It claims a huge cache and ever more OOM kills, and inflates a MiB a second.
    Lying,
    /// It inflates by a MiB a second, unasked.
    Eager,
}

/// What a guest is and does, in MiB. A test may change it between runs.
#[derive(Clone, Copy, Debug, Default)]
pub struct Guest {
    /// The RAM that it is configured with.
    pub size: u64,
    /// `--min-memory`.
    pub minimum: u64,
    /// `--weight`.
    pub weight: u32,
    /// Anonymous memory.
    pub anonymous: u64,
    /// The part of that which it sweeps, at 100 MiB a second.
    pub hot: u64,
    /// Further pages that it touches each second, anywhere in its anonymous memory.
    pub strays: u64,
    /// A file that it has read once.
    pub file: u64,
    /// Whether it reads that again each second.
    pub rereads: bool,
    /// Memory that counts as cache, but cannot be dropped.
    pub tmpfs: u64,
    /// Lazily freed memory.
    pub lazy: u64,
    /// What its VMM holds for itself.
    pub overhead: u64,
    /// Anonymous memory that the host's kernel cannot evict.
    pub locked: u64,
    /// The percentage of a CPU that it uses. By default that is 100 if it sweeps or rereads, and otherwise 0.
    pub cpu: Option<u64>,
    /// The seconds between two scrapes of its VMM, each of which takes that a fifth of a second, or 0 for none.
    pub scrape_period: u64,
    /// What it writes to its disk each second.
    pub writes: u64,
    /// The seconds between two requests over its network, or 0 for none.
    pub request_period: u64,
    /// The host's page cache of an image that all the guests with such a cache share. The first is charged for it.
    pub image: u64,
    /// Whether the service has no right to offload it.
    pub has_no_cgroup: bool,
    /// Whether its OOM killer ends a process every second.
    pub is_crash_looping: bool,
    /// Whether it runs ebb's init.
    pub has_init: bool,
    /// Its balloon driver.
    pub driver: Driver,
}

/// A job, in MiB.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The seconds of CPU time that it needs, without any fault.
    pub work: f64,
    /// The memory that it allocates, and frees at its end.
    pub fresh: u64,
    /// What it uses of the guest's anonymous memory, such as its kernel.
    pub reused: u64,
}

impl Job {
    /// The job of the `fleet` scenario.
    pub const CI: Self = Self { work: 1.01, fresh: 128, reused: 12 };
}
