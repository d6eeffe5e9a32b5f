//! The service's record of one guest: its measurements, when to poll it, and what the policy is
//! told of it.

use std::sync::Arc;
use std::time::Duration;

use ebb_api::firecracker::State;
use ebb_api::{CachedImage, Charge, Status};
use ebb_reclaim::{ACTIVE_CPU, Account, Activity, Observation, SETTLE_TIME, Task};
use tokio::sync::{Notify, mpsc, watch};

use crate::activity::LastActive;
use crate::decision_log::DecisionLog;
use crate::leases::RequestedLeases;
use crate::timing::TICK;
use crate::{Measurement, Process, Usage, Vmm};

/// The usual time between two polls, which are requests for a VMM's status.
const POLL_PERIOD: Duration = Duration::from_secs(10);
/// The time between two polls while the guest sleeps or nobody has a use for the reply. A poll
/// wakes the guest and its VMM, whereas the kernel's figures show for free when the guest starts to
/// work.
pub(crate) const RARE_POLL_PERIOD: Duration = Duration::from_secs(120);
/// How often a sleeping guest's CPU time is read, unless its size changes.
const SLEEPING_CPU_PERIOD: Duration = Duration::from_secs(5);
/// A guest whose size has changed by this much is measured again.
const NOTABLE_CHANGE: u64 = 1 << 20;
/// The last poll of a guest whose size has changed by this much is out of date.
const STALE_CHANGE: u64 = 8 * NOTABLE_CHANGE;

/// What the service needs its guests' polls for, which sets how often they are made. Each level
/// includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Interest {
    /// Nobody has a use for the replies.
    None,
    /// Someone is reading the service's reports, or the host may soon need memory.
    Figures,
    /// The policy may reclaim from idle guests, so it needs their current offers.
    Offers,
    /// The guests are over the budget, so the policy may reclaim from any of them.
    Deficit,
}

/// How the service's loop reaches a guest's task.
pub(crate) struct Mailbox {
    pub poll: Arc<Notify>,
    pub orders: mpsc::UnboundedSender<Task>,
    pub leases: watch::Sender<RequestedLeases>,
}

/// One guest, as the service's loop and the guest's task share it. Times are since the service
/// started.
pub(crate) struct Guest {
    pub pid: u32,
    pub process: Arc<dyn Process>,
    pub vmm: Arc<dyn Vmm>,
    pub mailbox: Mailbox,
    /// The VMM's last reply, and when it came.
    pub status: Option<(Status, Duration)>,
    /// Whether the last poll succeeded, so that `status` is its reply.
    pub is_up: bool,
    /// Whether the last poll got no reply in time.
    pub has_timed_out: bool,
    /// When the last poll ended, or `None` while one is in progress.
    pub polled_at: Option<Duration>,
    /// [`Self::size`] at the last poll, less what the service has reclaimed since.
    pub polled_size: u64,
    pub measurement: Measurement,
    /// When `measurement` was made.
    measured_at: Duration,
    /// [`Process::resident`] when `measurement` was made.
    measured_resident: u64,
    /// [`Process::resident`] at the last sample.
    pub resident: u64,
    pub last_active: LastActive,
    /// Whether the VMM is carrying out an order that activity would cancel. The order itself uses
    /// CPU time, so the service does not count that as work, and leaves it to the order to notice
    /// activity.
    pub is_cpu_exempt: bool,
    /// The policy's state for this guest.
    pub account: Account,
    /// The `memory.low` that the VMM has accepted a lease on, or 0.
    pub protected: u64,
    pub charge: Charge,
    pub decision_log: DecisionLog,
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
            has_timed_out: false,
            polled_at: None,
            polled_size: 0,
            measured_at: now,
            measured_resident: resident,
            resident,
            is_cpu_exempt: false,
            account: Account::default(),
            protected: 0,
            charge: Charge::default(),
            decision_log: DecisionLog::default(),
        }
    }

    /// The VMM's last reply, however old.
    pub fn last_status(&self) -> Option<&Status> {
        self.status.as_ref().map(|(status, _)| status)
    }

    /// What the guest has in memory and in swap. Offloading does not change this sum: only the
    /// guest itself and a trim do.
    pub fn size(&self) -> u64 {
        self.resident + self.measurement.usage.swapped
    }

    fn idle_time(&self, now: Duration) -> Duration {
        now.saturating_sub(self.last_active.at())
    }

    /// Reads the guest's resident size and CPU time, which is cheap, and makes a full measurement
    /// if those show a change or activity.
    pub fn sample(&mut self, now: Duration, swap_latency: Duration) {
        let Some(resident) = self.process.resident().filter(|_| !self.vmm.is_withdrawn()) else {
            // The guest has gone. A poll makes its task notice that, and remove it from the
            // service.
            return self.mailbox.poll.notify_one();
        };
        self.resident = resident;
        let has_changed = resident.abs_diff(self.measured_resident) >= NOTABLE_CHANGE;
        let is_still = self.account.estimate.activity == Activity::Sleeping && !has_changed;
        let cpu_period = if is_still { SLEEPING_CPU_PERIOD } else { TICK };
        if now >= self.last_active.read_at() + cpu_period && !self.is_cpu_exempt {
            match self.process.cpu() {
                Some(cpu) => self.last_active.record_cpu(now, cpu),
                None => self.mailbox.poll.notify_one(),
            }
        }
        if has_changed || self.last_active.at() == now {
            self.measure(now, swap_latency);
        }
    }

    /// Reads all of the kernel's counters for the guest. Returns `None` if its process has ended.
    pub fn measure(&mut self, now: Duration, swap_latency: Duration) -> Option<()> {
        let earlier_faults = self.measurement.faults.major;
        self.measurement = self.process.measure()?;
        self.resident = self.process.resident()?;
        let period = (now - self.measured_at).max(SETTLE_TIME);
        self.measured_at = now;
        self.measured_resident = self.resident;
        // A guest that is waiting for swap on a disk is at work, though it uses no CPU.
        let faults = self.measurement.faults.major.saturating_sub(earlier_faults);
        let waited_seconds = faults as f64 * swap_latency.as_secs_f64();
        if waited_seconds > ACTIVE_CPU * period.as_secs_f64() && !self.is_cpu_exempt {
            self.last_active.mark_active(now);
        }
        Some(())
    }

    /// The guest's usage as of the last sample, and the images that it has open.
    pub fn usage(&self) -> (Usage, &[CachedImage]) {
        let usage = self.measurement.usage;
        let total = (usage.total + self.resident).saturating_sub(self.measured_resident);
        (Usage { total, ..usage }, self.last_status().map_or(&[], |status| &status.images))
    }

    /// Whether the guest has worked or changed size since its last poll, so that its offers are out
    /// of date.
    fn is_stale(&self) -> bool {
        self.polled_at.is_none_or(|polled_at| {
            polled_at < self.last_active.at()
                || self.size().abs_diff(self.polled_size) >= STALE_CHANGE
        })
    }

    /// Whether orders should wait for the next poll, because the guest is idle and its last poll is
    /// out of date. A poll that has just ended is always good enough, so that a guest whose size
    /// keeps changing still gets orders.
    fn needs_fresh_poll(&self, now: Duration) -> bool {
        let is_recent = |then| then >= self.last_active.at() && now < then + 2 * TICK;
        self.idle_time(now) >= SETTLE_TIME
            && self.is_stale()
            && !self.polled_at.is_some_and(is_recent)
    }

    /// Tells the guest's task to poll the VMM, if that is due and no poll is in progress.
    pub fn poll_if_due(&mut self, now: Duration, interest: Interest) {
        let Some(polled_at) = self.polled_at else { return };
        if now >= polled_at + self.poll_period(now, polled_at, interest) {
            self.polled_at = None;
            self.mailbox.poll.notify_one();
        }
    }

    /// How long after the last poll, which ended at `polled_at`, the next one is due.
    fn poll_period(&self, now: Duration, polled_at: Duration, interest: Interest) -> Duration {
        let is_at_work = self.idle_time(now) < SETTLE_TIME;
        let balloon = self.account.leases.balloon;
        let footprint = self.measurement.held + self.measurement.usage.swapped;
        // Only the guest's own statistics can show that its balloon leaves it short of memory.
        let may_be_short = balloon > 0
            && self.last_status().is_some_and(|it| footprint + balloon > it.memory_bytes / 2);
        let period = match self.account.estimate.activity {
            _ if self.last_active.needs_confirmation() => Duration::ZERO,
            _ if is_at_work && may_be_short => TICK,
            _ if is_at_work && interest == Interest::Deficit => SETTLE_TIME,
            _ if !is_at_work && interest >= Interest::Offers && self.is_stale() => Duration::ZERO,
            _ if interest == Interest::None && self.is_up => RARE_POLL_PERIOD,
            Activity::Sleeping
                if !self.is_stale() && polled_at > self.last_active.at() + POLL_PERIOD =>
            {
                RARE_POLL_PERIOD
            }
            _ => POLL_PERIOD,
        };
        match &self.status {
            // A guest that is booting has no statistics yet. Waiting for as long as it has been up
            // finds them soon, and backs off if it never gives any.
            Some((status, received))
                if status.statistics.is_none() && interest > Interest::None =>
            {
                let uptime = Duration::from_secs(status.uptime_seconds)
                    .saturating_add(polled_at.saturating_sub(*received));
                period.min(uptime.max(TICK))
            }
            _ => period,
        }
    }

    /// What the policy is told of the guest.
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
        // Other VMMs do not report their images, and untrusted ones are not believed. So all mapped
        // page cache counts as shared: it may be an image that other guests use too, or the VMM's own
        // code.
        let knows_images = self.vmm.kind().is_none() && self.vmm.is_trusted();
        let shared = if knows_images { self.charge.shared_bytes } else { measurement.mapped_cache };
        // An operator's guest whose minimum is not known is left alone. A user must not gain that by
        // stopping a VMM.
        let assumed_minimum = if self.vmm.is_trusted() { measurement.held } else { 0 };
        let cache = measurement.usage.cache;
        Observation {
            size: status.map_or(0, |status| status.memory_bytes),
            minimum: status.map_or(assumed_minimum, |status| status.min_memory_bytes),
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
            takes_limit: self.vmm.takes_limit() && measurement.has_own_cgroup,
            awaits_stats: self.is_up && self.needs_fresh_poll(now),
            has_init: status.is_some_and(Status::can_trim_itself),
            swap_obstacle: status.and_then(Status::obstacle).or(measurement.offload_obstacle),
            growth: self.size().saturating_sub(self.polled_size),
            balloon: fresh.and_then(|status| status.trimmable_balloon().ok()),
        }
    }

    /// Hands the policy's leases to the guest's task, once the guest's minimum is known.
    pub fn request_leases(&self, now: Duration) {
        if self.status.is_none() && self.vmm.is_trusted() {
            return;
        }
        let leases = self.account.leases;
        // The policy says how much the guest may grow by, and `memory.high` is the size that it may
        // grow to. That is rounded so that it does not change with every step.
        let size_after = |growth| (self.resident + growth) / NOTABLE_CHANGE * NOTABLE_CHANGE;
        let requested = RequestedLeases {
            balloon: leases.balloon,
            memory_low: if self.measurement.has_own_cgroup { leases.protection } else { 0 },
            memory_high: leases.growth.map(size_after),
            fetch_limit: leases.fetch,
            oom_score: leases.oom_score,
            drops_behind: leases.drops_behind,
            is_at_work: self.idle_time(now) < SETTLE_TIME,
        };
        self.mailbox
            .leases
            .send_if_modified(|sent| std::mem::replace(sent, requested) != requested);
    }
}
