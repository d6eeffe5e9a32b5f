//! Measuring a VMM's process, and reclaiming from its cgroup.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use async_trait::async_trait;
use ebb_cgroup::{Cgroup, Own, Swapping, parse};
use ebb_reclaim::Reason;
use parking_lot::Mutex;
use procfs::FromRead;
use procfs::process::{Stat, Status};

use super::faults::{Counters, FaultCounter};
use super::usage::{held, mapped_cache, unmapped_swap_cache, usage};
use super::{settings, swap};
use crate::{Freed, Gap, Measurement, Process};

/// A killed VMM stays in its cgroup until the kernel has freed its memory, so removing that is retried.
const REMOVAL_ATTEMPTS: u32 = 30;
const REMOVAL_PERIOD: Duration = Duration::from_millis(100);
/// A cgroup with this much page cache is told to swap in preference to dropping that.
const NOTABLE_CACHE: u64 = 32 << 20;

/// The files are kept open, so they stay this process's even if its ID is used again.
pub(crate) struct LinuxProcess {
    pid: u32,
    statm: File,
    stat: File,
    status: File,
    tracked: Mutex<Tracked>,
}

struct Tracked {
    cgroup: Option<OwnCgroup>,
    /// The cgroup that it is in, whether or not that is its own.
    member_of: Option<Cgroup>,
    /// The last cgroup that it had to itself, and the OOM kills there before it. A process that is ending has left
    /// that already.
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

    /// The settings behind this can change at any time.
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

pub(crate) fn read<T: FromRead>(mut file: &File) -> Option<T> {
    let mut bytes = Vec::with_capacity(4096);
    file.rewind().and_then(|()| file.take(u64::MAX).read_to_end(&mut bytes)).ok()?;
    // A process's name is in these files, and need not be UTF-8.
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// One of the first numbers in a file, in a single system call.
fn read_number(file: &File, index: usize) -> Option<u64> {
    let mut text = [0; 64];
    let length = file.read_at(&mut text, 0).ok()?;
    parse::amount(str::from_utf8(&text[..length]).ok()?.split(' ').nth(index)?)
}

fn read_clock(clock: libc::clockid_t) -> Option<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to the one value that it is given.
    let is_read = unsafe { libc::clock_gettime(clock, &raw mut time) } == 0;
    is_read.then_some(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?))
}

/// The CPU time that a process has used.
pub(crate) fn process_cpu(pid: u32) -> Option<Duration> {
    let mut clock = 0;
    // SAFETY: the call writes only to the one value that it is given.
    let is_found = unsafe { libc::clock_getcpuclockid(pid.try_into().ok()?, &raw mut clock) } == 0;
    read_clock(is_found.then_some(clock)?)
}

/// Runs `work` on this thread, and also returns the CPU time that it took.
pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let clock = || read_clock(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or_default();
    let before = clock();
    (work(), clock().saturating_sub(before))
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

    /// Its own cgroup, and whether reclaim from that takes a swappiness.
    fn own_cgroup(&self) -> Option<(Cgroup, bool)> {
        self.tracked.lock().cgroup.as_ref().map(|own| (own.cgroup.clone(), own.takes_swappiness))
    }

    /// The process may change cgroup at any time, or others may join it.
    fn follow_cgroup(&self, tracked: &mut Tracked) {
        tracked.member_of = Cgroup::of(self.pid);
        let found = tracked.member_of.clone().and_then(|cgroup| cgroup.owned_by(self.pid));
        tracked.member_of = found.clone().or(tracked.member_of.take());
        if found.as_ref() != tracked.cgroup.as_ref().map(|own| &own.cgroup) {
            let counted = |cgroup: &Cgroup| (cgroup.clone(), oom_kills(cgroup).unwrap_or(0));
            tracked.last_cgroup = found.as_ref().map(counted).or(tracked.last_cgroup.take());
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
        Some(Measurement {
            held: held(&status)?,
            usage: usage(&status, own.map(|own| (&own.cgroup, &*memory_stat)))?,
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
            let charges = || (cgroup.amount("memory.current").unwrap_or(0), cgroup.clean_cache());
            let (before, cache) = charges();
            let swapping = if takes_swappiness && cache >= NOTABLE_CACHE {
                Swapping::Preferred
            } else if settings::is_swappiness_zero() {
                Swapping::Forced
            } else {
                Swapping::Allowed
            };
            // What the guest faults in meanwhile hides a part of what was freed, so a success counts in full.
            let at_least = if cgroup.reclaim(bytes, swapping)? { bytes } else { 0 };
            let (after, cache_left) = charges();
            // The kernel takes page cache too, and that has not gone to swap.
            Ok(before
                .saturating_sub(after)
                .max(at_least)
                .saturating_sub(cache.saturating_sub(cache_left)))
        };
        reclaim_with(reclaim).await
    }

    async fn drop_cache(&self, bytes: u64) -> io::Result<Freed> {
        let Some((cgroup, takes_swappiness)) = self.own_cgroup() else {
            return Ok(Freed::default());
        };
        let reclaim = move || {
            let before = cgroup.clean_cache();
            // An older kernel may swap a little too, but starts with cache that is not in use.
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
