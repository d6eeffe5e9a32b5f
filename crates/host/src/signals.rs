//! What the kernel says about one guest. None of these files waits for the guest or its monitor.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use ebb_cgroup::Cgroup;
use ebb_cgroup::parse::{self, Workingset};
use ebb_reclaim::Faults;
use procfs::FromRead;
use procfs::process::Stat;

/// A monitor's process. Its files stay its own even if its ID is used again.
pub(crate) struct Process {
    pub pid: u32,
    sizes: File,
    stat: File,
    status: File,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    /// Anonymous, shared and hugetlb memory. The program's own text is shared with other monitors.
    pub held: u64,
    pub swapped: u64,
}

fn read<'b>(file: &File, buffer: &'b mut [u8]) -> Option<&'b [u8]> {
    let length = file.read_at(buffer, 0).ok()?;
    Some(&buffer[..length])
}

impl Process {
    pub fn open(pid: u32) -> io::Result<Self> {
        let open = |file| File::open(format!("/proc/{pid}/{file}"));
        Ok(Self { pid, sizes: open("statm")?, stat: open("stat")?, status: open("status")? })
    }

    /// Its resident size, or `None` once it has gone. This is the cheapest sign that it has changed.
    pub fn resident(&self) -> Option<u64> {
        let mut buffer = [0; 128];
        let text = str::from_utf8(read(&self.sizes, &mut buffer)?).ok()?;
        let pages: u64 = text.split(' ').nth(1)?.parse().ok()?;
        (pages > 0).then_some(pages * procfs::page_size())
    }

    /// `None` once it has gone.
    pub fn usage(&self) -> Option<Usage> {
        let mut buffer = [0; 4096];
        let text = String::from_utf8_lossy(read(&self.status, &mut buffer)?);
        let bytes = |key| {
            let value = text.lines().find_map(|line| line.strip_prefix(key))?;
            Some(value.split_whitespace().next()?.parse::<u64>().ok()? << 10)
        };
        Some(Usage {
            held: bytes("RssAnon:")? + bytes("RssShmem:")? + bytes("HugetlbPages:").unwrap_or(0),
            swapped: bytes("VmSwap:")?,
        })
    }

    fn stat(&self) -> Option<Stat> {
        Stat::from_read(read(&self.stat, &mut [0; 1024])?).ok()
    }
}

/// A guest's counters at one moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct Signals {
    pub usage: Usage,
    pub cpu: Duration,
    pub major_faults: u64,
    /// These come from its cgroup.
    pub workingset: Option<Workingset>,
    /// See [`swapped_in_from_memory`].
    pub fast_swap_ins: u64,
    pub stall: Option<Duration>,
}

impl Signals {
    /// `None` once the process has gone.
    pub fn read(process: &Process, cgroup: Option<&Cgroup>) -> Option<Self> {
        let (mut usage, stat) = (process.usage()?, process.stat()?);
        let read = |file| cgroup.and_then(|cgroup| cgroup.read(file));
        let counters = read("memory.stat").unwrap_or_default();
        // The process's figure leaves a memfd backing out.
        let swapped = read("memory.swap.current").and_then(|text| parse::amount(&text));
        usage.swapped = usage.swapped.max(swapped.unwrap_or(0));
        Some(Self {
            usage,
            cpu: Duration::from_millis(
                (stat.utime + stat.stime) * 1000 / procfs::ticks_per_second(),
            ),
            // Only the cgroup counts the faults that KVM serves in a kernel thread.
            major_faults: parse::keyed(&counters, "pgmajfault").unwrap_or(stat.majflt),
            workingset: parse::workingset(&counters),
            fast_swap_ins: swapped_in_from_memory(&counters),
            stall: read("memory.pressure").and_then(|text| parse::stall(&text)),
        })
    }
}

/// From `memory.stat` or `/proc/vmstat`: the pages that came back from zswap, or were all zeros. Each is
/// a major fault, though no device is read.
fn swapped_in_from_memory(counters: &str) -> u64 {
    ["zswpin", "swpin_zero"].iter().filter_map(|key| parse::keyed(counters, key)).sum()
}

/// Counts a guest's refaults from its cgroup, or estimates them where it has none.
#[derive(Default)]
pub(crate) struct FaultCounter {
    /// The kernel leaves out refaults that are not recent, so the rest of the major faults stand in.
    is_undercounted: bool,
    total: Faults,
    last: Option<Signals>,
    /// The host's refaults and fast swap-ins at the last estimate.
    host: (Workingset, u64),
}

impl FaultCounter {
    pub fn new(is_undercounted: bool) -> Self {
        Self { is_undercounted, ..Self::default() }
    }

    pub fn update(&mut self, signals: &Signals) -> Faults {
        let Some(last) = self.last.replace(*signals) else { return self.total };
        let major = signals.major_faults.saturating_sub(last.major_faults);
        let (rise, fast) = match (last.workingset, signals.workingset) {
            (Some(old), Some(new)) => {
                (rise(old, new), signals.fast_swap_ins.saturating_sub(last.fast_swap_ins))
            }
            (None, None) if major > 0 => self.estimate(major),
            (None, None) => Default::default(),
            // The process has moved to or from a cgroup of its own.
            _ => return self.total,
        };
        self.total.major += major.saturating_sub(fast);
        self.total.refaults +=
            if self.is_undercounted { rise.refaults.max(major) } else { rise.refaults };
        self.total.activations += rise.activations;
        self.total.restores += rise.restores;
        self.total
    }

    /// Takes each major fault for a refault, with as many of them hot or fast as on the host as a whole.
    fn estimate(&mut self, major: u64) -> (Workingset, u64) {
        let counters = fs::read_to_string("/proc/vmstat").unwrap_or_default();
        let Some(now) = parse::workingset(&counters) else {
            return (Workingset { refaults: major, activations: major, restores: major }, 0);
        };
        let before = std::mem::replace(&mut self.host, (now, swapped_in_from_memory(&counters)));
        let (host, fast) = (rise(before.0, now), self.host.1.saturating_sub(before.1));
        // Faults on files are major too, so no more than the host had can have been refaults.
        let refaults = major.min(host.refaults);
        let part = |count: u64| count.saturating_mul(refaults) / host.refaults.max(1);
        let counts = Workingset {
            refaults,
            activations: part(host.activations),
            restores: part(host.restores),
        };
        (counts, fast.saturating_mul(major) / host.refaults.max(major))
    }
}

fn rise(old: Workingset, new: Workingset) -> Workingset {
    Workingset {
        refaults: new.refaults.saturating_sub(old.refaults),
        activations: new.activations.saturating_sub(old.activations),
        restores: new.restores.saturating_sub(old.restores),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The totals after so many major faults, counted refaults and fast swap-ins.
    fn after(
        is_undercounted: bool,
        major_faults: u64,
        refaults: u64,
        fast_swap_ins: u64,
    ) -> (u64, u64) {
        let mut counter = FaultCounter::new(is_undercounted);
        counter.update(&Signals { workingset: Some(Workingset::default()), ..Signals::default() });
        let workingset = Some(Workingset { refaults, ..Workingset::default() });
        let total = counter.update(&Signals {
            major_faults,
            workingset,
            fast_swap_ins,
            ..Signals::default()
        });
        (total.refaults, total.major)
    }

    #[test]
    fn a_zswap_hit_is_a_refault_but_no_wait_for_a_device() {
        assert_eq!(swapped_in_from_memory("zswpin 70\nzswpout 9\nswpin_zero 20\n"), 90);
        assert_eq!(
            [after(false, 100, 100, 90), after(false, 100, 800, 800)],
            [(100, 10), (800, 0)]
        );
    }

    #[test]
    fn major_faults_stand_in_for_refaults_only_where_the_kernel_leaves_some_out() {
        assert_eq!(
            [true, false].map(|is_undercounted| after(is_undercounted, 100, 3, 0).0),
            [100, 3]
        );
    }
}
