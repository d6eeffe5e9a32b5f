//! [`Kernel`] for Linux, through `/proc` and cgroup v2.

mod cpu_time;
mod faults;
mod kubelet;
mod proc_file;
mod process;
mod settings;
mod swap;
mod usage;

use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::thread::available_parallelism;
use std::{fs, io};

use ebb_cgroup::{Cgroup, ROOT, parse};
use ebb_reclaim::Swap;
use parking_lot::Mutex;
use procfs::{Current, LoadAverage, Meminfo};

pub(crate) use self::cpu_time::{process_cpu, timed};
pub(crate) use self::proc_file::read;
use self::process::LinuxProcess;
use self::swap::SwapLatency;
pub use self::swap::{pool, swap};
pub use self::usage::usage_of;
pub(crate) use self::usage::{held, swapped};
use crate::{Budget, Gap, HostMemory, Kernel, Pool, Process};

pub(crate) struct Linux {
    swap_latency: Mutex<SwapLatency>,
    /// See [`Options::eviction_threshold`](crate::Options::eviction_threshold).
    eviction_threshold: Option<Budget>,
}

impl Linux {
    pub fn new(eviction_threshold: Option<Budget>) -> Self {
        Self { swap_latency: Mutex::default(), eviction_threshold }
    }
}

impl Kernel for Linux {
    fn gaps(&self) -> Vec<Gap> {
        host_gaps()
    }

    fn cpus(&self) -> (usize, usize) {
        static CPUS: LazyLock<usize> =
            LazyLock::new(|| available_parallelism().map_or(1, Into::into));
        // The count of runnable tasks includes this thread, whose CPU is otherwise idle.
        let runnable = LoadAverage::current().map_or(1, |load| load.cur as usize);
        (*CPUS, (*CPUS + 1).saturating_sub(runnable.max(1)))
    }

    fn memory(&self, common_parent: Option<&Cgroup>) -> Option<HostMemory> {
        let info = Meminfo::current().ok()?;
        let total = info.mem_total;
        let available = info.mem_available?;
        if let Some(threshold) = self.eviction_threshold {
            let spare = kubelet::available(&info).saturating_sub(threshold.bytes_of(total));
            // The guests' parent may be the cgroup of a single pod, which has room for all of its guest.
            return Some(HostMemory { total, available: available.min(spare), limit: None });
        }
        let limits =
            common_parent.into_iter().flat_map(Cgroup::ancestors).filter_map(|level| level.limit());
        Some(HostMemory { total, available, limit: limits.min() })
    }

    fn swap(&self) -> Swap {
        self.swap_latency.lock().read()
    }

    fn pool(&self) -> Pool {
        pool()
    }

    fn oom_kills(&self) -> u64 {
        parse::keyed(&fs::read_to_string("/proc/vmstat").unwrap_or_default(), "oom_kill")
            .unwrap_or(0)
    }

    fn open(&self, pid: u32) -> io::Result<Arc<dyn Process>> {
        Ok(Arc::new(LinuxProcess::open(pid)?))
    }
}

/// What this host lacks, whichever guests it runs.
pub fn host_gaps() -> Vec<Gap> {
    let controllers = fs::read_to_string(Path::new(ROOT).join("cgroup.controllers"));
    let has_memory =
        controllers.is_ok_and(|list| list.split_whitespace().any(|name| name == "memory"));
    let checks = [
        (Gap::CgroupV2, has_memory),
        (Gap::MemoryReclaim, Path::new(ROOT).join("memory.reclaim").exists()),
        (Gap::Swap, rustix::system::sysinfo().totalswap > 0),
        (Gap::Psi, fs::read("/proc/pressure/memory").is_ok()),
        (Gap::ReclaimSwappiness, settings::reclaim_takes_swappiness()),
        (Gap::RefaultCounts, !settings::counts_only_recent_refaults()),
        (Gap::Swappiness, settings::reclaim_takes_swappiness() || !settings::is_swappiness_zero()),
    ];
    checks.into_iter().filter(|(_, is_present)| !is_present).map(|(gap, _)| gap).collect()
}
