//! What the host can spare, and what it offers for dropping lazily freed memory.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::{fs, io};

use procfs::{Current, Meminfo};

const CGROUP_ROOT: &str = "/sys/fs/cgroup";

/// Whether a tenth of the machine's memory is available, and of every cgroup limit above us.
pub(crate) fn has_room() -> bool {
    let machine = Meminfo::current()
        .is_ok_and(|info| info.mem_available.is_some_and(|spare| spare >= info.mem_total / 10));
    machine && Cgroup::current().is_none_or(|cgroup| cgroup.has_room())
}

pub(crate) fn has_thp() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")
            .is_ok_and(|modes| !modes.contains("[never]"))
    });
    *ANSWER
}

pub(crate) fn has_swap() -> bool {
    rustix::system::sysinfo().totalswap > 0
}

/// The cgroup v2 that this process is in.
pub(crate) struct Cgroup(PathBuf);

impl Cgroup {
    pub fn current() -> Option<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
        let path = memberships.lines().find_map(|line| line.strip_prefix("0::/"))?;
        Some(Self(Path::new(CGROUP_ROOT).join(path)))
    }

    /// Whether reclaiming from it touches no other process.
    pub fn is_ours_alone(&self) -> bool {
        let read = |file| fs::read_to_string(self.0.join(file)).unwrap_or_default();
        read("cgroup.procs").trim() == std::process::id().to_string()
            && read("cgroup.stat").lines().any(|line| line == "nr_descendants 0")
    }

    /// Reclaims only what needs no swap, which includes lazily freed pages. Linux takes the
    /// `swappiness` argument from 6.11.
    pub fn reclaim_without_swapping(&self, bytes: u64) -> io::Result<()> {
        match fs::write(self.0.join("memory.reclaim"), format!("{bytes} swappiness=0")) {
            // It found less than was asked for.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            outcome => outcome,
        }
    }

    fn has_room(&self) -> bool {
        self.0.ancestors().take_while(|level| level.starts_with(CGROUP_ROOT)).all(|level| {
            let read = |file| fs::read_to_string(level.join(file)).ok()?.trim().parse::<u64>().ok();
            let limit = ["memory.max", "memory.high"].into_iter().filter_map(read).min();
            limit.is_none_or(|limit| {
                read("memory.current").is_some_and(|used| used <= limit / 10 * 9)
            })
        })
    }
}
