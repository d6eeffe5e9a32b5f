//! How much swap the host has, and how fast it answers.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::{Duration, Instant};

use ebb_reclaim::Swap;
use rustix::fs::{major, minor};

/// A latency is taken over at least this many reads, since the kernel counts whole milliseconds.
const LEAST_READS: u64 = 16;
/// Swap that was slow gets another chance after this long with too few reads to judge it by.
const MEMORY: Duration = Duration::from_secs(300);

/// The host's swap just now, with no latency.
pub fn swap() -> Swap {
    let info = rustix::system::sysinfo();
    let unit = u64::from(info.mem_unit);
    Swap { total: info.totalswap * unit, free: info.freeswap * unit, latency: Duration::ZERO }
}

#[derive(Default)]
pub(crate) struct SwapWatch {
    /// Reads, and milliseconds spent on them, when the present sample began.
    mark: Option<(u64, u64)>,
    latency: Option<(Duration, Instant)>,
}

impl SwapWatch {
    pub fn read(&mut self) -> Swap {
        let swap = swap();
        if swap.total > 0 {
            self.sample(reads_of_swap_devices());
        }
        let latency = self.latency.filter(|(_, when)| when.elapsed() < MEMORY);
        latency.map_or(swap, |(latency, _)| Swap { latency, ..swap })
    }

    fn sample(&mut self, (reads, millis): (u64, u64)) {
        let mark = *self.mark.get_or_insert((reads, millis));
        match reads.checked_sub(mark.0).zip(millis.checked_sub(mark.1)) {
            Some((..LEAST_READS, _)) => return,
            Some((reads, millis)) => {
                let latency = Duration::from_micros(millis.saturating_mul(1000) / reads);
                let smoothed = self.latency.map_or(latency, |(old, _)| (old + latency) / 2);
                self.latency = Some((smoothed, Instant::now()));
            }
            // A device has been taken away.
            None => {}
        }
        self.mark = Some((reads, millis));
    }
}

fn reads_of_swap_devices() -> (u64, u64) {
    let areas = fs::read_to_string("/proc/swaps").unwrap_or_default();
    let reads = areas.lines().skip(1).filter_map(|line| {
        let area = fs::metadata(line.split_whitespace().next()?.replace("\\040", " ")).ok()?;
        let device = if area.file_type().is_block_device() { area.rdev() } else { area.dev() };
        let path = format!("/sys/dev/block/{}:{}/stat", major(device), minor(device));
        let figures = fs::read_to_string(path).ok()?;
        let figure = |index| figures.split_whitespace().nth(index)?.parse::<u64>().ok();
        figure(0).zip(figure(3))
    });
    reads.fold((0, 0), |total, (reads, millis)| (total.0 + reads, total.1 + millis))
}
