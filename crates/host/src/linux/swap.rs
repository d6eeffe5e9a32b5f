//! How much swap the host has, and how fast it answers.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use ebb_reclaim::Swap;
use procfs::process::Process;
use rustix::fs::{major, minor};

use crate::Pool;

/// A latency is averaged over at least this many reads, because the kernel counts whole
/// milliseconds.
const MIN_READS: u64 = 16;
/// A latency is forgotten after this long with too few reads to measure it again. That gives swap
/// that was slow another chance.
const LATENCY_MAX_AGE: Duration = Duration::from_secs(300);

/// The host's swap at this moment, without its latency.
pub fn swap() -> Swap {
    let info = rustix::system::sysinfo();
    let unit = u64::from(info.mem_unit);
    Swap { total: info.totalswap * unit, free: info.freeswap * unit, latency: Duration::ZERO }
}

/// The memory that the host's zram swap devices take up at this moment.
pub fn pool() -> Pool {
    let Swap { total, free, .. } = swap();
    if total == free {
        return Pool::default();
    }
    let memory_of = |area: PathBuf| {
        let figures =
            fs::read_to_string(Path::new("/sys/block").join(area.file_name()?).join("mm_stat"))
                .ok()?;
        // The third field is `mem_used_total`.
        figures.split_whitespace().nth(2)?.parse::<u64>().ok()
    };
    let devices = areas().into_iter().filter(|area| area.starts_with("/dev"));
    Pool { bytes: devices.filter_map(memory_of).sum(), swapped: total.saturating_sub(free) }
}

/// A block device's completed reads, and the milliseconds that they took.
#[derive(Clone, Copy, Default)]
struct Reads {
    count: u64,
    millis: u64,
}

/// Measures the read latency of the host's swap devices.
#[derive(Default)]
pub(crate) struct SwapLatency {
    /// The devices' counters when the present sample began.
    start: Option<Reads>,
    /// The smoothed latency, and when it was last updated.
    latency: Option<(Duration, Instant)>,
}

impl SwapLatency {
    /// Returns the host's swap, with its latency if that is known.
    pub fn read(&mut self) -> Swap {
        let swap = swap();
        if swap.total > 0 {
            self.sample(reads_of_swap_devices());
        }
        let latency = self.latency.filter(|(_, when)| when.elapsed() < LATENCY_MAX_AGE);
        latency.map_or(swap, |(latency, _)| Swap { latency, ..swap })
    }

    fn sample(&mut self, reads: Reads) {
        let start = *self.start.get_or_insert(reads);
        match reads.count.checked_sub(start.count).zip(reads.millis.checked_sub(start.millis)) {
            Some((..MIN_READS, _)) => return,
            Some((count, millis)) => {
                let latency = Duration::from_micros(millis.saturating_mul(1000) / count);
                let smoothed = self.latency.map_or(latency, |(old, _)| (old + latency) / 2);
                self.latency = Some((smoothed, Instant::now()));
            }
            // The counters have fallen, so a swap device has been removed.
            None => {}
        }
        self.start = Some(reads);
    }
}

/// The devices and files that the host swaps to.
fn areas() -> Vec<PathBuf> {
    let table = fs::read_to_string("/proc/swaps").unwrap_or_default();
    table
        .lines()
        .skip(1)
        .filter_map(|line| Some(unescape(line.split_whitespace().next()?).into()))
        .collect()
}

fn reads_of_swap_devices() -> Reads {
    let reads = areas()
        .into_iter()
        .filter_map(|area| reads_of(&area).or_else(|| reads_of(&mount_source(&area)?)));
    reads.fold(Reads::default(), |total, reads| Reads {
        count: total.count + reads.count,
        millis: total.millis + reads.millis,
    })
}

/// The reads of a block device, or of the device that a file is on.
fn reads_of(path: &Path) -> Option<Reads> {
    let file = fs::metadata(path).ok()?;
    let device = if file.file_type().is_block_device() { file.rdev() } else { file.dev() };
    let figures =
        fs::read_to_string(format!("/sys/dev/block/{}:{}/stat", major(device), minor(device)))
            .ok()?;
    let figure = |index| figures.split_whitespace().nth(index)?.parse::<u64>().ok();
    Some(Reads { count: figure(0)?, millis: figure(3)? })
}

/// The device that a file's file system is mounted from. This is for files whose metadata does not
/// lead to a device: btrfs gives its files a device number that belongs to no block device, and a
/// file may be in a folder that the service cannot enter.
fn mount_source(file: &Path) -> Option<PathBuf> {
    let mounts = Process::myself().ok()?.mountinfo().ok()?;
    let above = mounts
        .iter()
        .filter(|mount| file.starts_with(unescape(&mount.mount_point.to_string_lossy())));
    let mount = above.max_by_key(|mount| mount.mount_point.as_os_str().len())?;
    Some(unescape(mount.mount_source.as_ref()?).into())
}

fn unescape(path: &str) -> String {
    path.replace("\\040", " ")
}
