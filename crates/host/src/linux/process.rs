//! Measuring a VMM's process, and reclaiming from its cgroup.

use std::fs::File;
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use ebb_cgroup::{Cgroup, Own, Swapping, parse};
use ebb_reclaim::Reason;
use parking_lot::Mutex;
use procfs::process::{Stat, Status};

use super::cpu_time::{process_cpu, timed};
use super::faults::{Counters, FaultCounter};
use super::proc_file::{read, read_number};
use super::usage::{held, mapped_cache, unmapped_swap_cache, usage};
use super::{settings, swap};
use crate::{Freed, Gap, Measurement, Process};

/// How often the removal of a VMM's cgroup is tried. A killed VMM stays in its cgroup until the
/// kernel has freed its memory.
const REMOVAL_ATTEMPTS: u32 = 30;
const REMOVAL_PERIOD: Duration = Duration::from_millis(100);
/// When a cgroup with this much clean page cache is offloaded, the kernel is told to prefer
/// swapping to dropping that cache.
const NOTABLE_CACHE: u64 = 32 << 20;

/// A VMM's process. Its files in `/proc` are kept open, so that they never refer to a later process
/// with the same ID.
pub(crate) struct LinuxProcess {
    pid: u32,
    statm: File,
    stat: File,
    status: File,
    tracked: Mutex<Tracked>,
}

/// What the service remembers of the process between two measurements.
struct Tracked {
    cgroup: Option<OwnCgroup>,
    /// The cgroup that the process is in, whether or not it has that to itself.
    member_of: Option<Cgroup>,
    /// The last cgroup that the process had to itself, with the count of OOM kills there when it
    /// was first seen. This is kept because a process that is ending has already left its cgroup.
    last_cgroup: Option<(Cgroup, u64)>,
    faults: FaultCounter,
}

/// A cgroup that holds only the VMM, and what the service can do with it.
struct OwnCgroup {
    cgroup: Cgroup,
    /// `memory.current`.
    current: Option<File>,
    may_reclaim: bool,
    takes_swappiness: bool,
}

impl OwnCgroup {
    fn new(cgroup: Cgroup) -> Self {
        Self {
            current: File::open(cgroup.path().join("memory.current")).ok(),
            may_reclaim: cgroup.may_write("memory.reclaim"),
            takes_swappiness: cgroup.takes_swappiness(),
            cgroup,
        }
    }

    /// Why the cgroup cannot be offloaded, if anything prevents that. The settings involved can
    /// change at any time, so they are read on each call.
    fn offload_obstacle(&self) -> Option<(Reason, Gap)> {
        if !self.may_reclaim {
            Some((Reason::NoCgroup, Gap::Reclaim))
        } else if !self.takes_swappiness && settings::is_swappiness_zero() {
            Some((Reason::SwapForbidden, Gap::Swappiness))
        } else {
            self.cgroup.forbids_swap().then_some((Reason::SwapForbidden, Gap::SwapLimit))
        }
    }
}

/// Runs `reclaim`, which returns the bytes that it has freed, on a thread that may block.
async fn reclaim_with(
    reclaim: impl FnOnce() -> io::Result<u64> + Send + 'static,
) -> io::Result<Freed> {
    let (bytes, cpu) = tokio::task::spawn_blocking(|| timed(reclaim)).await?;
    Ok(Freed { bytes: bytes?, cpu })
}

fn oom_kills(cgroup: &Cgroup) -> Option<u64> {
    parse::keyed(&cgroup.read("memory.events")?, "oom_kill")
}

impl LinuxProcess {
    pub fn open(pid: u32) -> io::Result<Self> {
        let open = |file| File::open(format!("/proc/{pid}/{file}"));
        let faults = FaultCounter::new(settings::counts_only_recent_refaults());
        let tracked =
            Mutex::new(Tracked { cgroup: None, member_of: None, last_cgroup: None, faults });
        Ok(Self {
            pid,
            statm: open("statm")?,
            stat: open("stat")?,
            status: open("status")?,
            tracked,
        })
    }

    /// The process's own cgroup, and whether its `memory.reclaim` takes a swappiness.
    fn own_cgroup(&self) -> Option<(Cgroup, bool)> {
        self.tracked.lock().cgroup.as_ref().map(|own| (own.cgroup.clone(), own.takes_swappiness))
    }

    /// Looks the process's cgroup up again, because it may move at any time, or other processes may
    /// join it.
    fn follow_cgroup(&self, tracked: &mut Tracked) {
        let member_of = Cgroup::of(self.pid);
        let found = member_of.clone().and_then(|cgroup| cgroup.owned_by(self.pid));
        tracked.member_of = found.clone().or(member_of);
        if found.as_ref() != tracked.cgroup.as_ref().map(|own| &own.cgroup) {
            if let Some(cgroup) = &found {
                tracked.last_cgroup = Some((cgroup.clone(), oom_kills(cgroup).unwrap_or(0)));
            }
            tracked.cgroup = found.map(OwnCgroup::new);
        }
    }
}

#[async_trait]
impl Process for LinuxProcess {
    fn resident(&self) -> Option<u64> {
        let own = |tracked: &Tracked| read_number(tracked.cgroup.as_ref()?.current.as_ref()?, 0);
        if let Some(charged) = own(&self.tracked.lock()) {
            return Some(charged);
        }
        let pages = read_number(&self.statm, 1)?;
        (pages > 0).then_some(pages * procfs::page_size())
    }

    fn cpu(&self) -> Option<Duration> {
        process_cpu(self.pid)
    }

    fn measure(&self) -> Option<Measurement> {
        let tracked = &mut *self.tracked.lock();
        self.follow_cgroup(tracked);
        let status = read::<Status>(&self.status)?;
        let stat = read::<Stat>(&self.stat)?;
        let own = tracked.cgroup.as_ref();
        let read = |file| own?.cgroup.read(file);
        let memory_stat = read("memory.stat").unwrap_or_default();
        let counters = Counters::parse(&memory_stat, stat.majflt);
        let obstacle =
            own.map_or(Some((Reason::NoCgroup, Gap::OwnCgroup)), OwnCgroup::offload_obstacle);
        let held = held(&status)?;
        let current = own.and_then(|own| own.cgroup.amount("memory.current")).unwrap_or(0);
        // Pages that a process has from a fork or an earlier cgroup are charged to another.
        let reachable = if obstacle.is_none() { current } else { 0 };
        Some(Measurement {
            held,
            out_of_reach: held.saturating_sub(reachable),
            usage: usage(&status, own.map(|own| (&own.cgroup, &*memory_stat)), current)?,
            swap_cache: unmapped_swap_cache(&memory_stat).min(status.vmswap? << 10),
            mapped_cache: mapped_cache(&memory_stat),
            faults: tracked.faults.update(&counters),
            major_faults: counters.major_faults,
            workingset: counters
                .workingset
                .map(|counts| [counts.refaults, counts.activations, counts.restores]),
            stall: read("memory.pressure").and_then(|text| parse::stall(&text)),
            has_own_cgroup: own.is_some(),
            offload_obstacle: obstacle.map(|(reason, _)| reason),
            gaps: Vec::from_iter(obstacle.map(|(_, gap)| gap)),
        })
    }

    fn cgroup(&self) -> Option<Cgroup> {
        self.tracked.lock().member_of.clone()
    }

    async fn offload(&self, bytes: u64) -> io::Result<Freed> {
        let Some((cgroup, takes_swappiness)) = self.own_cgroup() else {
            return Ok(Freed::default());
        };
        let bytes = bytes.min(swap().room());
        let reclaim = move || {
            let charged = || cgroup.amount("memory.current").unwrap_or(0);
            let before = charged();
            let cache = cgroup.clean_cache();
            let swapping = if takes_swappiness && cache >= NOTABLE_CACHE {
                Swapping::Preferred
            } else if settings::is_swappiness_zero() {
                Swapping::Forced
            } else {
                Swapping::Allowed
            };
            // Pages that the guest faults in meanwhile hide a part of what was freed. So if the
            // kernel reports success, the whole amount counts.
            let at_least = if cgroup.reclaim(bytes, swapping)? { bytes } else { 0 };
            let freed = before.saturating_sub(charged()).max(at_least);
            // The kernel drops page cache too, which does not count as offloaded.
            let cache_dropped = cache.saturating_sub(cgroup.clean_cache());
            Ok(freed.saturating_sub(cache_dropped))
        };
        reclaim_with(reclaim).await
    }

    async fn drop_cache(&self, bytes: u64) -> io::Result<Freed> {
        let Some((cgroup, takes_swappiness)) = self.own_cgroup() else {
            return Ok(Freed::default());
        };
        let reclaim = move || {
            let before = cgroup.clean_cache();
            // A kernel that takes no swappiness may swap a little too, but it starts with inactive
            // page cache.
            let swapping = if takes_swappiness { Swapping::Never } else { Swapping::Allowed };
            cgroup.reclaim(bytes.min(before), swapping)?;
            Ok(before.saturating_sub(cgroup.clean_cache()))
        };
        reclaim_with(reclaim).await
    }

    fn was_oom_killed(&self) -> Option<bool> {
        let (cgroup, before) = self.tracked.lock().last_cgroup.clone()?;
        Some(oom_kills(&cgroup)? > before)
    }

    fn clean_up(&self) {
        let Some((cgroup, _)) = self.tracked.lock().last_cgroup.take() else { return };
        tokio::task::spawn_blocking(move || {
            for _ in (0..REMOVAL_ATTEMPTS).take_while(|_| Own::sweep_beside(&cgroup)) {
                std::thread::sleep(REMOVAL_PERIOD);
            }
        });
    }
}
