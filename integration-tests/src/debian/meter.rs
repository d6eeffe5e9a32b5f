//! Measures what a group of guests costs the host, by the kernel's figures.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use ebb_cgroup::parse;
use rustix::fs::{major, minor};

use crate::lab::host;
use crate::page_cache;
use crate::service::Cgroup;

/// Reads the memory use and the counters of the guests under one cgroup.
pub struct Meter {
    /// The parent of the guests' cgroups.
    pub cgroup: Cgroup,
    pub(super) image: PathBuf,
    initial_zram: u64,
}

impl Meter {
    pub(super) fn new(cgroup: Cgroup, image: PathBuf) -> Self {
        Self { cgroup, image, initial_zram: host::zram_bytes() }
    }

    /// The cgroups' memory, and the RAM that zram has taken since the start. zswap is charged to
    /// the cgroups.
    pub fn total(&self) -> u64 {
        self.cgroup.amount("memory.current") + host::zram_bytes().saturating_sub(self.initial_zram)
    }

    /// The host's page cache of the image.
    pub fn image(&self) -> u64 {
        page_cache::cached(&self.image)
    }

    /// The total without the image, of which the host has one copy however many guests there are.
    pub fn beside_image(&self) -> u64 {
        self.total().saturating_sub(self.image())
    }

    /// What one guest costs beside the image: its cgroup without page cache, and its part of zram.
    pub fn of_guest(&self, guest: &Cgroup) -> u64 {
        let [own, all] =
            [guest, &self.cgroup].map(|cgroup| cgroup.amount("memory.swap.current") >> 12);
        let zram = host::zram_bytes().saturating_sub(self.initial_zram) / all.max(1) * own;
        guest.amount("memory.current") - guest.stat("file") + zram
    }

    /// All that the host has read from the block device that holds the image. A process's own count
    /// would include its reads from swap.
    pub fn disk_reads(&self) -> u64 {
        let device = self.image.metadata().unwrap().dev();
        let path = format!("/sys/dev/block/{}:{}/stat", major(device), minor(device));
        let stat = fs::read_to_string(path).unwrap();
        stat.split_ascii_whitespace().nth(2).unwrap().parse::<u64>().unwrap() * 512
    }

    /// The guests' major faults.
    pub fn major_faults(&self) -> u64 {
        self.cgroup.stat("pgmajfault")
    }

    /// How many VMMs the host's OOM killer has ended.
    pub fn oom_kills(&self) -> u64 {
        parse::keyed(&self.cgroup.read("memory.events"), "oom_kill").unwrap()
    }
}
