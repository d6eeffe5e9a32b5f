//! A guest of another VMM, as the service and the commands see it.
//!
//! It implements [`Vmm`], so it offers the service what ebb's own VMM does, and [`Controls`], over
//! which trims, parks and wakes are written.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use ebb_api::firecracker::State;
use ebb_api::{BalloonStatus, ClientError, Driver, Ended, Managed, Name, Order, Status, VmmKind};
use ebb_reclaim::mechanisms::{self, Controls, Holder, Operations, Refusal};
use ebb_reclaim::{Balloon, Reason};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::activity::DeviceActivity;
use super::advice::{self, Pinned};
use super::changes::ChangeTracker;
use super::client::Reading;
use super::paging::Paging;
use super::process::VmmProcess;
use super::requests::{LastRead, Requests};
use super::rules::Rule;
use crate::linux::{process_cpu, swap};
use crate::{Setting, Vmm};

/// How often a trim or a park looks at the guest. Each look at the balloon is a request to the VMM.
const POLL_PERIOD: Duration = Duration::from_millis(200);

/// A guest of another VMM. Only [its task](super::guest_task) talks to that VMM, so a caller that
/// gives up on a request leaves nothing half done.
pub struct ManagedGuest {
    pub(super) name: Name,
    pub(super) vmm: VmmKind,
    rule: Rule,
    pub(super) process: Arc<VmmProcess>,
    pub(super) tracker: ChangeTracker,
    has_passthrough: bool,
    pub(super) requests: Mutex<Requests>,
    pub(super) requests_changed: Notify,
    pub(super) last_read: watch::Sender<LastRead>,
    pub(super) paging: Arc<Paging>,
    pub(super) activity: DeviceActivity,
}

impl ManagedGuest {
    pub(super) fn new(
        name: Name,
        vmm: VmmKind,
        rule: Rule,
        process: VmmProcess,
        tracker: ChangeTracker,
    ) -> Self {
        let last_read = LastRead {
            started: Instant::now(),
            outcome: Err(String::new()),
            operator_target: 0,
            is_final: false,
        };
        Self {
            name,
            vmm,
            rule,
            has_passthrough: process.has_passthrough(),
            activity: DeviceActivity::new(&process),
            process: Arc::new(process),
            tracker,
            requests: Mutex::default(),
            requests_changed: Notify::new(),
            last_read: watch::Sender::new(last_read),
            paging: Arc::default(),
        }
    }

    /// Changes what the guest's task is asked to do, and wakes the task.
    pub(super) fn request(&self, change: impl FnOnce(&mut Requests)) {
        change(&mut self.requests.lock());
        self.requests_changed.notify_one();
    }

    /// Fails if the service is in a dry run, and so may change nothing.
    pub fn require_allowed(&self) -> anyhow::Result<()> {
        self.tracker.require_allowed()
    }

    /// Has the guest's task read the VMM, and adds the kernel's figures. The counters that only
    /// ebb's own balloon device keeps are 0.
    pub async fn status(&self) -> anyhow::Result<Status> {
        let asked = Instant::now();
        let mut last_read = self.last_read.subscribe();
        self.request(|requests| requests.status_asked_at = Some(asked));
        let LastRead { outcome, operator_target, .. } = last_read
            .wait_for(|last_read| last_read.started >= asked || last_read.is_final)
            .await?
            .clone();
        self.describe(&outcome.map_err(anyhow::Error::msg)?, operator_target)
            .context("it has stopped")
    }

    /// Builds a status from a reading and the kernel's figures. Returns `None` if the VMM's process
    /// has ended.
    pub(super) fn describe(&self, reading: &Reading, operator_target: u64) -> Option<Status> {
        let figures = self.process.figures()?;
        let cgroup = self.process.own_cgroup();
        let pinned = if self.has_passthrough {
            Some(Pinned::Passthrough)
        } else if figures.locked > reading.size / 2 {
            Some(Pinned::Locked)
        } else {
            (figures.hugetlb > 0).then_some(Pinned::Hugetlb)
        };
        let balloon = reading.balloon.unwrap_or_default();
        // A balloon that could give statistics but has given none is taken to have no driver.
        let has_driver = reading.balloon.is_some()
            && (balloon.statistics.is_some() || balloon.statistics_period.is_none());
        let driver = has_driver.then(|| Driver {
            reporting: balloon.in_use().reporting,
            statistics: balloon.statistics.is_some(),
            deflate_on_oom: balloon.in_use().deflate_on_oom,
        });
        let disk_io = reading.disk_io.or(figures.io);
        let (operator_protects, protected_bytes) =
            cgroup.as_ref().map_or((0, 0), |cgroup| self.tracker.protection(cgroup));
        let requests = self.requests.lock();
        Some(Status {
            name: self.name.to_string(),
            pid: self.process.pid,
            state: if reading.is_paused { State::Paused } else { State::Running },
            uptime_seconds: figures.uptime_seconds,
            cpus: reading.cpus.try_into().unwrap_or(u8::MAX),
            memory_bytes: reading.size,
            resident_bytes: Some(figures.resident),
            lazy_free_bytes: None,
            can_drop_lazy: None,
            huge_page_bytes: None,
            swapped_bytes: Some(figures.swapped),
            locked_bytes: figures.locked,
            min_memory_bytes: self.rule.min_memory.0.max(operator_protects).min(reading.size),
            weight: self.rule.weight,
            protected_bytes,
            disk_read_bytes: disk_io.map(|(read, _)| read),
            disk_written_bytes: disk_io.map(|(_, written)| written),
            api_cpu_ms: figures.main_thread_ms,
            has_init: false,
            init_version: None,
            disk_full: None,
            saving: false,
            flushing: false,
            images: Vec::new(),
            idle_ms: self.activity.idle_time(&self.process, disk_io).as_millis().try_into().ok(),
            paging: self.paging.status(),
            discards: Default::default(),
            balloon: BalloonStatus {
                operator_bytes: operator_target,
                target_bytes: requests.balloon().max(operator_target),
                actual_bytes: balloon.actual.min(reading.size),
                driver,
            },
            statistics: balloon.statistics,
            cgroup_obstacle: None,
            pod: None,
            managed: Some(Managed {
                vmm: self.vmm,
                migrating: reading.is_migrating,
                pinned: pinned.is_some(),
                balloon_overridden: requests.is_overridden(),
                missing: advice::missing(self.vmm, reading, pinned, cgroup.is_some()),
            }),
        })
    }

    fn refusal(&self, error: anyhow::Error) -> ClientError {
        ClientError::Refused(self.name.clone(), format!("{error:#}"))
    }
}

#[async_trait]
impl Vmm for ManagedGuest {
    fn pid(&self) -> Result<Option<i32>, ClientError> {
        if self.is_withdrawn() {
            return Err(ClientError::NotRunning(self.name.clone()));
        }
        Ok(self.process.pid.try_into().ok())
    }

    async fn status(&self) -> Result<Status, ClientError> {
        Self::status(self).await.map_err(|error| self.refusal(error))
    }

    /// Other VMMs end no lease by themselves. The guest's task ends a lease on the balloon when it
    /// expires, and the journal lets a later service undo what a killed one has left.
    async fn lease(
        &self,
        setting: Setting,
        value: Option<u64>,
        time: Duration,
    ) -> Result<(), ClientError> {
        let value = value.filter(|_| !self.is_withdrawn());
        let outcome = match setting {
            Setting::Balloon => {
                Controls::lease(self, Holder::Policy, value.unwrap_or(0), time);
                Ok(())
            }
            Setting::Fetch => {
                self.paging.fetch_limit.lock().set(value, time);
                Ok(())
            }
            Setting::Protection => {
                let cgroup = value.and_then(|_| self.process.own_cgroup());
                self.tracker.protect(cgroup.as_ref(), value.unwrap_or(0))
            }
            // The policy never asks for this, because `Guest::observation` tells it that a managed
            // guest takes no limit.
            Setting::MemoryHigh => Err(anyhow!("a managed guest takes no limit")),
            Setting::DropBehind => Err(anyhow!("a managed guest has no init of ebb's")),
            Setting::OomScore => self.tracker.set_oom_score(value),
        };
        outcome.map_err(|error| self.refusal(error))
    }

    async fn carry_out(&self, order: Order) -> Result<Ended, ClientError> {
        let ended = mechanisms::carry_out(self, order).await;
        ended.map_err(|cause| ClientError::Refused(self.name.clone(), cause))
    }

    fn kind(&self) -> Option<VmmKind> {
        Some(self.vmm)
    }

    /// Other VMMs leave no sign of how they have ended, so any end may have been a kill.
    fn was_killed(&self) -> bool {
        true
    }

    fn is_withdrawn(&self) -> bool {
        self.requests.lock().is_withdrawn
    }
}

#[async_trait]
impl Controls for ManagedGuest {
    fn operations(&self) -> &Operations {
        &self.paging.operations
    }

    fn poll_period(&self) -> Duration {
        POLL_PERIOD
    }

    async fn check(&self) -> Result<(), Refusal> {
        self.require_allowed().map_err(|error| error.to_string())?;
        let status = self.status().await.map_err(|error| format!("{error:#}"))?;
        if status.state != State::Running {
            return Err("the guest is paused; resume it first".into());
        }
        status.obstacle().map_or(Ok(()), |reason| Err(reason.to_string()))
    }

    async fn residency(&self) -> Option<(u64, u64)> {
        self.process.figures().map(|figures| (figures.resident, figures.swapped))
    }

    async fn balloon(&self) -> Result<Balloon, Reason> {
        self.status().await.map_err(|_| Reason::Unresponsive)?.trimmable_balloon()
    }

    async fn balloon_excess(&self) -> u64 {
        // A marked target (see `trim`) is up to 2 MiB above the lease, so the excess is rounded
        // down to a multiple of that.
        let excess = |status: Status| {
            status.balloon.actual_bytes.saturating_sub(status.balloon.target_bytes)
        };
        self.status().await.map_or(0, excess) >> 21 << 21
    }

    fn lease(&self, holder: Holder, bytes: u64, time: Duration) {
        let mut requests = self.requests.lock();
        let before = requests.balloon();
        requests.leases.set(holder, bytes, time);
        if requests.balloon() != before {
            self.requests_changed.notify_one();
        }
    }

    fn cpu_time(&self) -> Duration {
        process_cpu(self.process.pid).unwrap_or_default()
    }

    fn idle_time(&self) -> Duration {
        self.activity.idle_time(&self.process, None)
    }

    async fn trim_by_init(&self) -> Option<Result<(), Refusal>> {
        None
    }

    async fn page_out(&self, bytes: u64) -> Result<Duration, Refusal> {
        Arc::clone(&self.paging).page_out(Arc::clone(&self.process), bytes).await
    }

    async fn fetch(&self) -> Result<(), Refusal> {
        Arc::clone(&self.paging).fetch(Arc::clone(&self.process)).await
    }

    fn swap_obstacle(&self) -> Option<String> {
        (swap().total == 0).then(|| Reason::NoSwap.to_string())
    }
}
