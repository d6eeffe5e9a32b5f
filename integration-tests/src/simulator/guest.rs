//! A simulated guest: its memory, its page cache, and its balloon's driver.

use std::time::Duration;

use ebb_api::firecracker::State;
use ebb_api::{BalloonStatus, CachedImage, PagingStatus, Status};
use ebb_host::{Measurement, Usage};
use ebb_reclaim::{FetchLimit, Reason};
use ebb_stats::GuestStats;

use super::lru::Pages;
use crate::MIB;
use crate::lab::host::Lru;

const PAGES_PER_MIB: u64 = 256;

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
    /// The part of that which it sweeps, at 128 MiB a second.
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
    /// Anonymous memory that the host's kernel cannot evict.
    pub locked: u64,
    /// The percentage of a CPU that it uses. By default that is 100 if it sweeps or rereads, and otherwise 0.
    pub cpu: Option<u64>,
    /// What it writes to its disk each second.
    pub writes: u64,
    /// Host page cache that is charged to it, of an image that all the guests with such a cache share.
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

/// A [`Guest`] as it runs.
pub(super) struct Machine {
    pub guest: Guest,
    /// Anonymous memory and tmpfs from the bottom, and the cache from the top.
    pub pages: Pages,
    pub cache: u64,
    pub balloon: u64,
    /// The two leases, in bytes.
    pub balloon_lease: u64,
    pub protection_lease: u64,
    pub fetch_limit: Option<FetchLimit>,
    pub oom_score: Option<u16>,
    paged_out: u64,
    woken_at: Option<u64>,
    filled: u64,
    cursor: u64,
    seconds: u64,
    cpu: Duration,
    written: u64,
    reads: u64,
    random: fastrand::Rng,
}

fn index(page: u64) -> usize {
    usize::try_from(page).unwrap()
}

impl Machine {
    pub fn new(guest: Guest, lru: Lru) -> Self {
        let mut machine = Self {
            guest,
            pages: Pages::new(lru, index(guest.size * PAGES_PER_MIB)),
            cache: 0,
            balloon: 0,
            balloon_lease: 0,
            protection_lease: 0,
            filled: 0,
            cursor: 0,
            seconds: 0,
            cpu: Duration::ZERO,
            written: 0,
            paged_out: 0,
            woken_at: None,
            fetch_limit: None,
            oom_score: None,
            reads: 0,
            random: fastrand::Rng::with_seed(guest.size),
        };
        machine.run();
        machine.resize_cache(guest.file);
        machine
    }

    fn touch(&mut self, mib: std::ops::Range<u64>) {
        (mib.start * PAGES_PER_MIB..mib.end * PAGES_PER_MIB)
            .for_each(|page| self.pages.touch(index(page)));
    }

    fn resize_cache(&mut self, cache: u64) {
        let (old, new) = (self.guest.size - self.cache, self.guest.size - cache);
        // Like Debian's kernel, it clears each page that the balloon takes.
        self.touch(old..new);
        self.pages.discard(index(old * PAGES_PER_MIB)..index(new * PAGES_PER_MIB));
        self.touch(new..old);
        self.cache = cache;
    }

    /// Runs for one second.
    pub fn run(&mut self) {
        let (guest, target) = (self.guest, self.balloon_lease / MIB);
        let used = guest.anonymous + guest.tmpfs;
        let wanted = match guest.driver {
            Driver::Absent => 0,
            Driver::Honest => target,
            Driver::StuckAt(most) => target.min(most),
            Driver::SlowToDeflate(rate) => target.max(self.balloon.saturating_sub(rate)),
            Driver::Clinging => target.max(self.balloon),
            Driver::Lying => target.min(self.balloon + 1),
            Driver::Eager => self.balloon + 1,
        };
        // It deflates on OOM.
        self.balloon = wanted.min(guest.size - used);
        let room = guest.size - used - self.balloon;
        self.resize_cache(self.cache.min(room));
        self.touch(self.filled..used);
        self.filled = used;
        if guest.rereads {
            self.reads += (guest.file - self.cache) * MIB;
            self.resize_cache(guest.file.min(room));
            self.touch(guest.size - self.cache..guest.size);
        }
        for _ in 0..guest.hot.min(128) * PAGES_PER_MIB {
            self.cursor = (self.cursor + 1) % (guest.hot * PAGES_PER_MIB);
            self.pages.touch(index(self.cursor));
        }
        for _ in 0..guest.strays {
            self.pages.touch(index(self.random.u64(..guest.anonymous * PAGES_PER_MIB)));
        }
        self.seconds += 1;
        let percent = guest.cpu.unwrap_or(if guest.hot > 0 || guest.rereads { 100 } else { 0 });
        self.cpu += Duration::from_millis(percent * 10);
        self.written += guest.writes * MIB;
    }

    pub fn held(&self) -> u64 {
        self.pages.resident() * 4096 + self.guest.lazy * MIB
    }

    /// Offloads up to this many bytes, and returns how many it did.
    pub fn evict(&mut self, bytes: u64) -> u64 {
        let evictable = self.pages.resident().saturating_sub(self.guest.locked * PAGES_PER_MIB);
        self.pages.evict(evictable.min(bytes / 4096)) * 4096
    }

    /// Moves as much of it to swap as there is `room` for.
    pub fn page_out(&mut self, room: u64) {
        self.paged_out += self.evict(room);
    }

    /// What its init does in a trim.
    pub fn drop_cache(&mut self) {
        self.resize_cache(0);
    }

    /// What `ebb wake` does.
    pub fn wake(&mut self) {
        (self.balloon_lease, self.woken_at) = (0, Some(self.seconds));
        self.touch(0..self.filled);
    }

    /// What its VMM would reply.
    pub fn status(&self) -> Status {
        let guest = self.guest;
        let statistics = match guest.driver {
            Driver::Absent => None,
            Driver::Lying => Some(GuestStats {
                available_bytes: Some(u64::MAX),
                cache_bytes: Some(u64::MAX),
                oom_kills: Some(self.seconds / 30),
                ..GuestStats::default()
            }),
            _ => Some(GuestStats {
                available_bytes: Some(
                    (guest.size - guest.anonymous - guest.tmpfs - self.balloon) * MIB,
                ),
                cache_bytes: Some((self.cache + guest.tmpfs) * MIB),
                oom_kills: Some(if guest.is_crash_looping { self.seconds } else { 0 }),
                ..GuestStats::default()
            }),
        };
        let driver = statistics.map(|_| ebb_api::Driver {
            reporting: true,
            statistics: true,
            deflate_on_oom: true,
        });
        Status {
            images: Vec::from_iter((guest.image > 0).then_some(CachedImage {
                device: 1,
                inode: 1,
                cached_bytes: guest.image * MIB,
            })),
            paging: PagingStatus {
                paged_out_bytes: self.paged_out,
                woken_ms_ago: self.woken_at.map(|then| (self.seconds - then) * 1000),
                ..PagingStatus::default()
            },
            disk_full: None,
            saving: false,
            flushing: false,
            api_cpu_ms: 0,
            has_init: guest.has_init,
            managed: None,
            name: String::new(),
            pid: 0,
            state: State::Running,
            uptime_seconds: self.seconds,
            cpus: 1,
            memory_bytes: guest.size * MIB,
            resident_bytes: Some(self.held()),
            lazy_free_bytes: Some(guest.lazy * MIB),
            can_drop_lazy: Some(true),
            huge_page_bytes: None,
            swapped_bytes: Some(self.pages.swapped * 4096),
            locked_bytes: 0,
            min_memory_bytes: guest.minimum * MIB,
            weight: guest.weight,
            protected_bytes: self.protection_lease,
            disk_read_bytes: Some(self.reads),
            disk_written_bytes: Some(self.written),
            discards: Default::default(),
            balloon: BalloonStatus {
                operator_bytes: 0,
                target_bytes: self.balloon_lease,
                actual_bytes: self.balloon * MIB,
                driver,
            },
            statistics,
        }
    }

    /// What the host's kernel would say of it.
    pub fn measure(&self) -> Measurement {
        Measurement {
            held: self.held(),
            usage: Usage {
                total: self.held() + self.guest.image * MIB,
                cache: self.guest.image * MIB,
                swapped: self.pages.swapped * 4096,
            },
            cpu: self.cpu,
            faults: self.pages.faults,
            // About what zram takes.
            stall: Some(Duration::from_micros(self.pages.faults.refaults * 5)),
            has_own_cgroup: !self.guest.has_no_cgroup,
            offload_obstacle: self.guest.has_no_cgroup.then_some(Reason::NoCgroup),
            ..Measurement::default()
        }
    }
}
