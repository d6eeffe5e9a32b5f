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
            stall: read("memory.pressure").and_then(|text| parse::stall(&text)),
        })
    }
}

/// Counts a guest's refaults from its cgroup, or estimates them where it has none.
#[derive(Default)]
pub(crate) struct FaultCounter {
    total: Faults,
    last: Option<Signals>,
    /// The host's counters at the last estimate.
    host: Workingset,
}

impl FaultCounter {
    pub fn update(&mut self, signals: &Signals) -> Faults {
        let Some(last) = self.last.replace(*signals) else { return self.total };
        let major = signals.major_faults.saturating_sub(last.major_faults);
        let rise = match (last.workingset, signals.workingset) {
            (Some(old), Some(new)) => rise(old, new),
            (None, None) if major > 0 => self.estimate(major),
            (None, None) => Workingset::default(),
            // The counters have changed hands.
            _ => return self.total,
        };
        self.total.major += major;
        self.total.refaults += rise.refaults;
        self.total.activations += rise.activations;
        self.total.restores += rise.restores;
        self.total
    }

    /// Takes each major fault for a refault, with as many of them hot as on the host as a whole.
    fn estimate(&mut self, major: u64) -> Workingset {
        let now = fs::read_to_string("/proc/vmstat").ok().and_then(|text| parse::workingset(&text));
        let host = now.map(|now| rise(std::mem::replace(&mut self.host, now), now));
        let Some(host) = host else {
            return Workingset { refaults: major, activations: major, restores: major };
        };
        // Faults on files are major too, so no more than the host had can have been refaults.
        let refaults = major.min(host.refaults);
        let part = |count: u64| count.saturating_mul(refaults) / host.refaults.max(1);
        Workingset { refaults, activations: part(host.activations), restores: part(host.restores) }
    }
}

fn rise(old: Workingset, new: Workingset) -> Workingset {
    Workingset {
        refaults: new.refaults.saturating_sub(old.refaults),
        activations: new.activations.saturating_sub(old.activations),
        restores: new.restores.saturating_sub(old.restores),
    }
}
