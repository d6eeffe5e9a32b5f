//! Measuring a VMM's process, and reclaiming from its cgroup.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use ebb_cgroup::{Cgroup, Own, Swapping, parse};
use ebb_reclaim::Reason;
use parking_lot::Mutex;
use procfs::FromRead;
use procfs::process::{Stat, StatM, Status};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::faults::{Counters, FaultCounter};
use super::usage::{held, read_usage, usage};
use super::{settings, swap};
use crate::{Gap, Measurement, Process, Usage};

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
    original_oom_score: i16,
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
    stall_trigger: Option<Arc<AsyncFd<File>>>,
}

impl OwnCgroup {
    fn new(cgroup: Cgroup) -> Self {
        // SAFETY: a `File` owns one open descriptor for life, and this one is never replaced.
        let register =
            |file| unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) }.ok();
        Self {
            current: File::open(cgroup.path().join("memory.current")).ok(),
            may_reclaim: cgroup.may_write("memory.reclaim"),
            takes_swappiness: cgroup.takes_swappiness(),
            stall_trigger: cgroup.watch_stalls().ok().and_then(register).map(Arc::new),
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
            original_oom_score: std::fs::read_to_string(format!("/proc/{pid}/oom_score_adj"))?
                .trim()
                .parse()
                .map_err(io::Error::other)?,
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
        let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: each call writes only to the one value that it is given.
        let is_read = unsafe {
            libc::clock_getcpuclockid(self.pid.try_into().ok()?, &raw mut clock) == 0
                && libc::clock_gettime(clock, &raw mut time) == 0
        };
        is_read
            .then_some(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?))
    }

    fn held(&self) -> Option<u64> {
        held(&read(&self.status)?)
    }

    fn usage(&self) -> Option<Usage> {
        read_usage(&read(&self.status)?, self.own_cgroup().map(|(cgroup, _)| cgroup).as_ref())
    }

    fn measure(&self) -> Option<Measurement> {
        let tracked = &mut *self.tracked.lock();
        self.follow_cgroup(tracked);
        let (status, stat) = (read::<Status>(&self.status)?, read::<Stat>(&self.stat)?);
        let own = tracked.cgroup.as_ref();
        let read = |file| own?.cgroup.read(file);
        let memory_stat = read("memory.stat").unwrap_or_default();
        let counters = Counters::parse(&memory_stat, stat.majflt);
        let obstacle =
            own.map_or(Some((Reason::NoCgroup, Gap::OwnCgroup)), OwnCgroup::offload_obstacle);
        let lacks_trigger = own.is_some_and(|own| own.may_reclaim && own.stall_trigger.is_none());
        Some(Measurement {
            held: held(&status)?,
            usage: usage(&status, own.map(|own| (&own.cgroup, &*memory_stat)))?,
            cpu: Duration::from_millis(
                (stat.utime + stat.stime) * 1000 / procfs::ticks_per_second(),
            ),
            faults: tracked.faults.update(&counters),
            major_faults: counters.major_faults,
            workingset: counters
                .workingset
                .map(|counts| [counts.refaults, counts.activations, counts.restores]),
            stall: read("memory.pressure").and_then(|text| parse::stall(&text)),
            has_own_cgroup: own.is_some(),
            offload_obstacle: obstacle.map(|(reason, _)| reason),
            gaps: obstacle
                .map(|(_, gap)| gap)
                .into_iter()
                .chain(lacks_trigger.then_some(Gap::Trigger))
                .collect(),
        })
    }

    fn cgroup(&self) -> Option<Cgroup> {
        self.tracked.lock().member_of.clone()
    }

    async fn reclaim(&self, bytes: u64) -> io::Result<u64> {
        let Some((cgroup, takes_swappiness)) = self.own_cgroup() else { return Ok(0) };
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
        tokio::task::spawn_blocking(reclaim).await?
    }

    async fn drop_cache(&self, bytes: u64) -> io::Result<u64> {
        let Some((cgroup, takes_swappiness)) = self.own_cgroup() else { return Ok(0) };
        let reclaim = move || {
            let before = cgroup.clean_cache();
            // An older kernel may swap a little too, but starts with cache that is not in use.
            let swapping = if takes_swappiness { Swapping::Never } else { Swapping::Allowed };
            cgroup.reclaim(bytes.min(before), swapping)?;
            Ok(before.saturating_sub(cgroup.clean_cache()))
        };
        tokio::task::spawn_blocking(reclaim).await?
    }

    fn set_oom_score(&self, score: Option<u16>) -> io::Result<()> {
        let Ok(original) = u16::try_from(self.original_oom_score) else { return Ok(()) };
        // A process that has ended may have left its ID to another.
        if read::<StatM>(&self.statm).is_none_or(|sizes| sizes.resident == 0) {
            return Ok(());
        }
        std::fs::write(
            format!("/proc/{}/oom_score_adj", self.pid),
            score.unwrap_or(original).to_string(),
        )
    }

    fn was_oom_killed(&self) -> Option<bool> {
        let (cgroup, before) = self.tracked.lock().last_cgroup.clone()?;
        Some(oom_kills(&cgroup)? > before)
    }

    async fn stalled(&self) {
        let trigger = self.tracked.lock().cgroup.as_ref().and_then(|own| own.stall_trigger.clone());
        if let Some(trigger) = trigger
            && let Ok(mut event) = trigger.ready(Interest::PRIORITY).await
        {
            return event.clear_ready();
        }
        std::future::pending().await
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
