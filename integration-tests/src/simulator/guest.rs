//! A simulated guest: its memory, its page cache, and its balloon's driver.

use std::time::Duration;

use ebb_reclaim::{Balloon, Observation};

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
    /// Its size.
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
    /// Its driver.
    pub driver: Driver,
}

/// A [`Guest`] as it runs.
pub(super) struct Machine {
    pub guest: Guest,
    /// Anonymous memory and tmpfs from the bottom, and the cache from the top.
    pub pages: Pages,
    pub cache: u64,
    pub balloon: u64,
    pub offloaded: u64,
    filled: u64,
    cursor: u64,
    seconds: u64,
    busy: u64,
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
            offloaded: 0,
            filled: 0,
            cursor: 0,
            seconds: 0,
            busy: 0,
            reads: 0,
            random: fastrand::Rng::with_seed(guest.size),
        };
        machine.run(0);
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

    /// One second, with the balloon's target in MiB.
    pub fn run(&mut self, target: u64) {
        let guest = self.guest;
        let used = guest.anonymous + guest.tmpfs;
        let wanted = match guest.driver {
            Driver::Absent => 0,
            Driver::Honest => target,
            Driver::StuckAt(most) => target.min(most),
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
        self.busy += u64::from(guest.hot > 0 || guest.rereads);
    }

    pub fn held(&self) -> u64 {
        self.pages.resident() * 4096 + self.guest.lazy * MIB
    }

    pub fn observe(&self) -> Observation {
        let (guest, actual) = (self.guest, self.balloon * MIB);
        let balloon = match guest.driver {
            Driver::Absent => None,
            Driver::Lying => Some(Balloon {
                actual,
                available: u64::MAX,
                cache: u64::MAX,
                oom_kills: self.seconds / 30,
                ..Balloon::default()
            }),
            _ => Some(Balloon {
                actual,
                available: (guest.size - guest.anonymous - guest.tmpfs - self.balloon) * MIB,
                cache: (self.cache + guest.tmpfs) * MIB,
                ..Balloon::default()
            }),
        };
        Observation {
            size: guest.size * MIB,
            minimum: guest.minimum * MIB,
            weight: guest.weight,
            held: self.held(),
            lazy: guest.lazy * MIB,
            swapped: self.pages.swapped * 4096,
            faults: self.pages.faults,
            // About what zram takes.
            stall: Duration::from_micros(self.pages.faults.refaults * 5),
            cpu: Duration::from_secs(self.busy),
            disk_reads: self.reads,
            offloaded: self.offloaded,
            offload_obstacle: None,
            balloon,
        }
    }
}
