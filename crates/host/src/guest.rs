//! All that the service knows of one guest.

use std::sync::Arc;
use std::time::Duration;

use ebb_api::firecracker::State;
use ebb_api::{CachedImage, Charge, Status};
use ebb_reclaim::{ACTIVE_CPU, Account, Activity, Observation, SETTLE_TIME, Task};
use tokio::sync::{Notify, mpsc, watch};

use crate::activity::LastActive;
use crate::leases::Wanted;
use crate::report::Ledger;
use crate::{Measurement, Process, Service, Usage, Vmm};

const POLL_PERIOD: Duration = Duration::from_secs(10);
/// A poll wakes the guest and its VMM, so it is rare while the guest sleeps or nobody has a use for the reply. The
/// kernel's figures say when that changes.
pub(crate) const RARE_POLL_PERIOD: Duration = Duration::from_secs(120);
/// How often a sleeping guest's CPU time is read, unless its size changes.
const SLEEPING_CPU_PERIOD: Duration = Duration::from_secs(5);
/// A guest whose size has changed by this much is measured again, and by eight times as much, polled again.
const NOTABLE_CHANGE: u64 = 1 << 20;

/// What the service wants of its guests' polls. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Interest {
    None,
    /// Someone is reading its reports, or a need is near.
    Figures,
    /// Something may be taken from an idle guest.
    Offers,
    /// Something may be taken from any guest.
    Deficit,
}

/// How the service's loop reaches a guest's task.
pub(crate) struct Mailbox {
    pub poll: Arc<Notify>,
    pub orders: mpsc::UnboundedSender<Task>,
    pub leases: watch::Sender<Wanted>,
}

/// Times are since the service started.
pub(crate) struct Guest {
    pub pid: u32,
    pub process: Arc<dyn Process>,
    pub vmm: Arc<dyn Vmm>,
    pub mailbox: Mailbox,
    /// The VMM's last reply, and when it came.
    pub status: Option<(Status, Duration)>,
    /// Whether that reply is from the last poll.
    pub is_up: bool,
    /// Whether the last poll got no reply in time.
    pub is_silent: bool,
    /// When the last poll ended, or `None` while one is in progress.
    pub polled_at: Option<Duration>,
    /// [`Self::size`] then, less what the service has taken since.
    pub polled_size: u64,
    pub measurement: Measurement,
    /// When that was made, and [`Process::resident`] then.
    measured: (Duration, u64),
    /// [`Process::resident`] at the last sample.
    pub resident: u64,
    pub last_active: LastActive,
    /// Whether its VMM is carrying out an order that activity would cancel. Its CPU time then says nothing.
    pub is_watched: bool,
    pub account: Account,
    /// The lease on its `memory.low` that its VMM has accepted.
    pub protected: u64,
    pub charge: Charge,
    pub ledger: Ledger,
}

impl Guest {
    pub fn new(
        now: Duration,
        pid: u32,
        process: Arc<dyn Process>,
        vmm: Arc<dyn Vmm>,
        mailbox: Mailbox,
    ) -> Self {
        let resident = process.resident().unwrap_or(0);
        Self {
            pid,
            measurement: process.measure().unwrap_or_default(),
            last_active: LastActive::new(now, process.cpu().unwrap_or_default()),
            process,
            vmm,
            mailbox,
            status: None,
            is_up: false,
            is_silent: false,
            polled_at: None,
            polled_size: 0,
            measured: (now, resident),
            resident,
            is_watched: false,
            account: Account::default(),
            protected: 0,
            charge: Charge::default(),
            ledger: Ledger::default(),
        }
    }

    /// The VMM's last reply, however old.
    pub fn last_status(&self) -> Option<&Status> {
        self.status.as_ref().map(|(status, _)| status)
    }

    /// What it has in memory and in swap. Only the guest itself and a trim change that.
    pub fn size(&self) -> u64 {
        self.resident + self.measurement.usage.swapped
    }

    fn idle_time(&self, now: Duration) -> Duration {
        now.saturating_sub(self.last_active.at())
    }

    /// Reads what the kernel says at little cost, and the rest if that shows a change.
    pub fn sample(&mut self, now: Duration, swap_latency: Duration) {
        let Some(resident) = self.process.resident().filter(|_| !self.vmm.is_withdrawn()) else {
            // Its task finds out that it has gone.
            return self.mailbox.poll.notify_one();
        };
        self.resident = resident;
        let has_changed = resident.abs_diff(self.measured.1) >= NOTABLE_CHANGE;
        let is_still = self.account.estimate.activity == Activity::Sleeping && !has_changed;
        if now
            >= self.last_active.read_at()
                + if is_still { SLEEPING_CPU_PERIOD } else { Service::TICK }
            && !self.is_watched
        {
            match self.process.cpu() {
                Some(cpu) => self.last_active.take_cpu(now, cpu),
                None => self.mailbox.poll.notify_one(),
            }
        }
        if has_changed || self.last_active.at() == now {
            self.measure(now, swap_latency);
        }
    }

    /// Returns `None` if its process has ended.
    pub fn measure(&mut self, now: Duration, swap_latency: Duration) -> Option<()> {
        let before = std::mem::replace(&mut self.measurement, self.process.measure()?).faults.major;
        self.resident = self.process.resident()?;
        let (then, _) = std::mem::replace(&mut self.measured, (now, self.resident));
        // A guest that is waiting for swap on a disk is at work, though it uses no CPU.
        let waits = self.measurement.faults.major.saturating_sub(before) as f64
            * swap_latency.as_secs_f64();
        if waits > ACTIVE_CPU * (now - then).max(SETTLE_TIME).as_secs_f64() && !self.is_watched {
            self.last_active.note(now);
        }
        Some(())
    }

    /// Its usage as of the last sample, and its images.
    pub fn usage(&self) -> (Usage, &[CachedImage]) {
        let usage = self.measurement.usage;
        let total = (usage.total + self.resident).saturating_sub(self.measured.1);
        (Usage { total, ..usage }, self.last_status().map_or(&[], |status| &status.images))
    }

    /// Whether it has worked or has changed since its last poll, so that its offers are out of date.
    fn is_stale(&self) -> bool {
        self.polled_at.is_none_or(|then| {
            then < self.last_active.at()
                || self.size().abs_diff(self.polled_size) >= 8 * NOTABLE_CHANGE
        })
    }

    /// Whether an order should wait for its next poll. A guest that keeps changing gets one after each poll all the same.
    fn is_awaited(&self, now: Duration) -> bool {
        let is_recent = |then| then >= self.last_active.at() && now < then + 2 * Service::TICK;
        self.idle_time(now) >= SETTLE_TIME
            && self.is_stale()
            && !self.polled_at.is_some_and(is_recent)
    }

    /// Has it polled if that is due.
    pub fn poll_if_due(&mut self, now: Duration, interest: Interest) {
        let Some(then) = self.polled_at else { return };
        let is_at_work = self.idle_time(now) < SETTLE_TIME;
        let balloon = self.account.leases.balloon;
        let footprint = self.measurement.held + self.measurement.usage.swapped;
        // Only the guest can say that a balloon leaves it short.
        let may_be_short = balloon > 0
            && self.last_status().is_some_and(|it| footprint + balloon > it.memory_bytes / 2);
        let period = match self.account.estimate.activity {
            _ if self.last_active.is_in_doubt() => Duration::ZERO,
            _ if is_at_work && may_be_short => Service::TICK,
            _ if is_at_work && interest == Interest::Deficit => SETTLE_TIME,
            _ if !is_at_work && interest >= Interest::Offers && self.is_stale() => Duration::ZERO,
            _ if interest == Interest::None && self.is_up => RARE_POLL_PERIOD,
            Activity::Sleeping
                if !self.is_stale() && then > self.last_active.at() + POLL_PERIOD =>
            {
                RARE_POLL_PERIOD
            }
            _ => POLL_PERIOD,
        };
        // A guest that is booting has no statistics yet.
        let lacks_statistics = self.status.as_ref().filter(|(it, _)| it.statistics.is_none());
        let uptime = lacks_statistics.filter(|_| interest > Interest::None).map(|(it, at)| {
            Duration::from_secs(it.uptime_seconds).saturating_add(then.saturating_sub(*at))
        });
        let period = uptime.map_or(period, |uptime| period.min(uptime.max(Service::TICK)));
        if now >= then + period {
            self.polled_at = None;
            self.mailbox.poll.notify_one();
        }
    }

    pub fn observation(&self, now: Duration) -> Observation {
        let measurement = &self.measurement;
        let status = self.last_status();
        let fresh = status.filter(|_| self.is_up);
        let lazy = fresh
            .filter(|status| status.can_drop_lazy != Some(false))
            .and_then(|status| status.lazy_free_bytes);
        let woken_ago = |(status, received): &(Status, Duration)| {
            Some(Duration::from_millis(status.paging.woken_ms_ago?).saturating_add(now - *received))
        };
        // Another VMM does not name its images. What is mapped may be one that others use too, or that VMM's own code.
        let is_managed = self.vmm.kind().is_some();
        let shared = if is_managed { measurement.mapped_cache } else { self.charge.shared_bytes };
        let cache = measurement.usage.cache;
        Observation {
            size: status.map_or(0, |status| status.memory_bytes),
            // A guest whose minimum is not known is left alone.
            minimum: status.map_or(measurement.held, |status| status.min_memory_bytes),
            weight: status.map_or(1, |status| status.weight),
            held: measurement.held,
            lazy: lazy.unwrap_or(0).min(measurement.held),
            swapped: measurement.usage.swapped,
            swap_cache: measurement.swap_cache,
            cache: cache.saturating_sub(shared),
            has_shared_cache: cache > 0 && shared > 0,
            faults: measurement.faults,
            stall: measurement.stall.unwrap_or_default(),
            disk_reads: status.and_then(|status| status.disk_read_bytes).unwrap_or(0),
            idle: self.idle_time(now),
            woken_ago: self.status.as_ref().and_then(woken_ago),
            takes_orders: fresh.is_some_and(|status| {
                status.state == State::Running && status.obstacle().is_none()
            }),
            takes_limit: !is_managed && measurement.has_own_cgroup,
            is_awaited: self.is_up && self.is_awaited(now),
            has_init: fresh.is_some_and(Status::can_trim_itself),
            swap_obstacle: status.and_then(Status::obstacle).or(measurement.offload_obstacle),
            growth: self.size().saturating_sub(self.polled_size),
            balloon: fresh.and_then(|status| status.trimmable_balloon().ok()),
        }
    }

    /// Hands the policy's leases to its task.
    pub fn send_leases(&self, now: Duration) {
        let mut leases = self.account.leases;
        if !self.measurement.has_own_cgroup {
            leases.protection = 0;
        }
        // This is rounded so that it does not change with every step.
        let size = |growth| (self.resident + growth) / NOTABLE_CHANGE * NOTABLE_CHANGE;
        leases.growth = leases.growth.map(size);
        let wanted = (leases, self.idle_time(now) < SETTLE_TIME);
        if self.status.is_some() {
            self.mailbox.leases.send_if_modified(|sent| std::mem::replace(sent, wanted) != wanted);
        }
    }
}
