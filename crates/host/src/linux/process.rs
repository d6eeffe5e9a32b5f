//! Measuring a VMM's process, and reclaiming from its cgroup.

use std::fs::File;
use std::io::{self, Read, Seek};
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
use super::{settings, swap};
use crate::{Gap, Measurement, Process};

/// A killed VMM stays in its cgroup until the kernel has freed its memory, so removing that is retried.
const REMOVAL_ATTEMPTS: u32 = 30;
const REMOVAL_PERIOD: Duration = Duration::from_millis(100);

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
    /// The last cgroup that it had to itself. A process that is ending has left that already.
    last_cgroup: Option<Cgroup>,
    faults: FaultCounter,
}

/// A cgroup that holds only the VMM, and what the service can do with it.
struct OwnCgroup {
    cgroup: Cgroup,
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

fn read<T: FromRead>(mut file: &File) -> Option<T> {
    let mut bytes = Vec::with_capacity(4096);
    file.rewind().and_then(|()| file.take(u64::MAX).read_to_end(&mut bytes)).ok()?;
    // A process's name is in these files, and need not be UTF-8.
    T::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

fn held(status: &Status) -> Option<u64> {
    Some((status.rssanon? + status.rssshmem? + status.hugetlbpages.unwrap_or(0)) << 10)
}

impl LinuxProcess {
    pub fn open(pid: u32) -> io::Result<Self> {
        let open = |file| File::open(format!("/proc/{pid}/{file}"));
        let faults = FaultCounter::new(settings::counts_only_recent_refaults());
        let tracked = Mutex::new(Tracked { cgroup: None, last_cgroup: None, faults });
        Ok(Self {
            pid,
            statm: open("statm")?,
            stat: open("stat")?,
            status: open("status")?,
            tracked,
        })
    }

    /// The process may change cgroup at any time, or others may join it.
    fn follow_cgroup(&self, tracked: &mut Tracked) {
        let found = Cgroup::of(self.pid).filter(|cgroup| cgroup.holds_only(self.pid));
        if found.as_ref() != tracked.cgroup.as_ref().map(|own| &own.cgroup) {
            tracked.last_cgroup = found.clone().or(tracked.last_cgroup.take());
            tracked.cgroup = found.map(OwnCgroup::new);
        }
    }
}

#[async_trait]
impl Process for LinuxProcess {
    fn resident(&self) -> Option<u64> {
        let pages = read::<StatM>(&self.statm)?.resident;
        (pages > 0).then_some(pages * procfs::page_size())
    }

    fn held(&self) -> Option<u64> {
        held(&read(&self.status)?)
    }

    fn measure(&self) -> Option<Measurement> {
        let tracked = &mut *self.tracked.lock();
        self.follow_cgroup(tracked);
        let (status, stat) = (read::<Status>(&self.status)?, read::<Stat>(&self.stat)?);
        let own = tracked.cgroup.as_ref();
        let read = |file| own?.cgroup.read(file);
        let counters = Counters::parse(&read("memory.stat").unwrap_or_default(), stat.majflt);
        // The process's own figure leaves out a memfd backing.
        let cgroup_swap = read("memory.swap.current").and_then(|text| parse::amount(&text));
        let obstacle =
            own.map_or(Some((Reason::NoCgroup, Gap::OwnCgroup)), OwnCgroup::offload_obstacle);
        let lacks_trigger = own.is_some_and(|own| own.may_reclaim && own.stall_trigger.is_none());
        Some(Measurement {
            held: held(&status)?,
            swapped: (status.vmswap? << 10).max(cgroup_swap.unwrap_or(0)),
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
        Some(self.tracked.lock().cgroup.as_ref()?.cgroup.clone())
    }

    async fn reclaim(&self, bytes: u64) -> io::Result<u64> {
        let Some(cgroup) = self.cgroup() else { return Ok(0) };
        let bytes = bytes.min(swap().room());
        let swapping =
            if settings::is_swappiness_zero() { Swapping::Forced } else { Swapping::Allowed };
        let reclaim = move || {
            let charge = || cgroup.amount("memory.current").unwrap_or(0);
            let before = charge();
            // What the guest faults in meanwhile hides a part of what was freed, so a success counts in full.
            let at_least = if cgroup.reclaim(bytes, swapping)? { bytes } else { 0 };
            Ok(before.saturating_sub(charge()).max(at_least))
        };
        tokio::task::spawn_blocking(reclaim).await?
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
        let Some(cgroup) = self.tracked.lock().last_cgroup.take() else { return };
        tokio::task::spawn_blocking(move || {
            for _ in (0..REMOVAL_ATTEMPTS).take_while(|_| Own::sweep_beside(&cgroup)) {
                std::thread::sleep(REMOVAL_PERIOD);
            }
        });
    }
}
