//! Changes the host's settings, and reads its counters. The functions that change anything refuse
//! to run outside a lab host.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use procfs::{CurrentSI, KernelStats};

use crate::number_after;
use crate::process::shell;

/// Runs a script that changes the host.
#[track_caller]
pub fn change(script: &str) -> String {
    assert!(crate::environment::is_in_lab(), "only the lab host may be changed");
    shell(script)
}

/// A script that turns on 2 GiB of swap in compressed memory.
pub const ADD_SWAP: &str = "[ ! -e /modules/lzo-rle.ko ] || load lzo-rle; load zram
     echo 2G >/sys/block/zram0/disksize; mkswap /dev/zram0; swapon /dev/zram0";

/// A script that makes the cgroup `guests`.
pub const ADD_CGROUP: &str =
    "cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir guests; cd /";

/// Runs [`ADD_SWAP`].
pub fn add_swap() {
    change(ADD_SWAP);
}

/// Adds `/dev/nullb0`, a disk of 1 GiB that takes this long over each request.
pub fn add_slow_disk(latency: Duration) {
    change(&format!(
        "xargs load </modules/null_blk.needs
         insmod /modules/null_blk.ko gb=1 memory_backed=1 irqmode=2 completion_nsec={}",
        latency.as_nanos()
    ));
}

/// Adds a disk with [`add_slow_disk`], and turns on swap there.
pub fn add_disk_swap(latency: Duration) {
    add_slow_disk(latency);
    change("mkswap /dev/nullb0; swapon /dev/nullb0");
}

/// How the kernel orders pages for eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lru {
    /// MGLRU, which is Debian's default.
    Generations,
    /// Active and inactive lists.
    Classic,
}

/// Readies the lab host for `ebb host`: zram, an LRU, and the cgroup `guests` for `--cgroup`.
pub fn prepare_for_reclaim(lru: Lru) -> PathBuf {
    add_swap();
    let switch = if lru == Lru::Generations { 'y' } else { 'n' };
    change(&format!("echo {switch} >/sys/kernel/mm/lru_gen/enabled"));
    cgroup("guests")
}

/// Adds the ordinary user `user`, in the group `kvm`, and gives it this thread's runtime folder.
pub fn add_user() {
    change(&format!(
        "mkdir -p /etc; echo user:x:1000:1000::/:/bin/sh >/etc/passwd; echo kvm:x:36:user >/etc/group
         chown 0:36 /dev/kvm; chmod 660 /dev/kvm; chmod 755 /; chown 1000 {}",
        crate::product::runtime_dir().display()
    ));
}

/// Sets the size of the hugetlb pool.
pub fn set_huge_pages(count: u64) {
    change(&format!("echo {count} >/proc/sys/vm/nr_hugepages"));
    assert_eq!(meminfo("HugePages_Total"), count);
}

/// Makes a cgroup with the memory controller, and returns its folder.
pub fn cgroup(name: &str) -> PathBuf {
    change(&format!("cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir {name}"));
    Path::new("/sys/fs/cgroup").join(name)
}

/// Moves this process, and so its later children, into a cgroup.
pub fn join(cgroup: &Path) {
    change(&format!("echo {} >{}/cgroup.procs", std::process::id(), cgroup.display()));
}

/// A figure of `/proc/meminfo`, in the unit that it has there.
pub fn meminfo(name: &str) -> u64 {
    number_after(&fs::read_to_string("/proc/meminfo").unwrap(), &format!("{name}:"))
}

/// The RAM that all zram devices take up.
pub fn zram_bytes() -> u64 {
    let devices = fs::read_dir("/sys/block").unwrap().flatten();
    let figures =
        devices.filter_map(|device| fs::read_to_string(device.path().join("mm_stat")).ok());
    figures.map(|line| line.split_whitespace().nth(2).unwrap().parse::<u64>().unwrap()).sum()
}

/// A counter of `/proc/vmstat`.
pub fn vmstat(name: &str) -> u64 {
    number_after(&fs::read_to_string("/proc/vmstat").unwrap(), &format!("\n{name} "))
}

/// Measures the CPU time of the whole host, on all its CPUs.
pub struct CpuTimer {
    started: Instant,
    unused: Duration,
}

impl CpuTimer {
    /// Starts measuring.
    pub fn start() -> Self {
        Self { started: Instant::now(), unused: Self::unused().0 }
    }

    /// Returns the total time that the CPUs have not been at work, and the number of CPUs. Busy
    /// time is worked out from this, because the kernel times idle periods exactly, but may only
    /// sample busy ones.
    fn unused() -> (Duration, u32) {
        let stats = KernelStats::current().unwrap();
        let waits = [stats.total.iowait_duration(), stats.total.steal_duration()];
        let unused = stats.total.idle_duration() + waits.into_iter().flatten().sum();
        (unused, stats.cpu_time.len().try_into().unwrap())
    }

    /// The seconds of CPU time since [`Self::start`].
    pub fn seconds(&self) -> f64 {
        let (unused, cpus) = Self::unused();
        (self.started.elapsed() * cpus + self.unused).saturating_sub(unused).as_secs_f64()
    }
}

/// Makes khugepaged scan without pause, and waits until it has been through all memory a few times.
pub fn run_khugepaged() {
    let khugepaged = "/sys/kernel/mm/transparent_hugepage/khugepaged";
    let set_pause =
        |millis: u32| change(&format!("echo {millis} >{khugepaged}/scan_sleep_millisecs"));
    let scans = || {
        let count = fs::read_to_string(format!("{khugepaged}/full_scans")).unwrap();
        count.trim().parse::<u64>().unwrap()
    };
    let before = scans();
    set_pause(0);
    crate::eventually("khugepaged to come by", scans, |&now| now > before + 3);
    set_pause(10_000);
}
