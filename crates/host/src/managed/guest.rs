//! A guest of another VMM, as the service and the commands see it. It offers the leases that ebb's own VMM does.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use async_trait::async_trait;
use ebb_api::firecracker::State;
use ebb_api::{BalloonStatus, ClientError, Driver, Ended, Managed, Name, Order, Status, VmmKind};
use ebb_reclaim::mechanisms::{self, BalloonLeases, Controls, Holder};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::activity::DeviceActivity;
use super::advice::{self, Pinned};
use super::changes::Changed;
use super::monitor::Reading;
use super::paging::Paging;
use super::process::VmmProcess;
use super::rules::Rule;
use crate::{Setting, Vmm};

/// After the operator has set the balloon, the service keeps off it for this long.
const OVERRIDE_TIME: Duration = Duration::from_secs(60);

/// A guest of another VMM. Only its [keeper](super::keeper) talks to that VMM, so a caller that gives up on a request
/// leaves nothing half done.
pub struct ManagedGuest {
    pub(super) name: Name,
    pub(super) vmm: VmmKind,
    rule: Rule,
    pub(super) process: Arc<VmmProcess>,
    pub(super) changed: Changed,
    has_passthrough: bool,
    pub(super) wishes: Mutex<Wishes>,
    pub(super) wishes_changed: Notify,
    pub(super) latest: watch::Sender<Latest>,
    pub(super) paging: Arc<Paging>,
    pub(super) activity: DeviceActivity,
}

/// What is wanted of a guest's keeper.
#[derive(Default)]
pub(super) struct Wishes {
    pub leases: BalloonLeases,
    /// When a status was last asked for.
    pub asked: Option<Instant>,
    /// When the operator last set the balloon over a lease.
    pub overridden: Option<Instant>,
    /// Everything is to be undone, and the guest given up.
    pub is_leaving: bool,
}

impl Wishes {
    pub fn is_overridden(&self) -> bool {
        self.overridden.is_some_and(|then| then.elapsed() < OVERRIDE_TIME)
    }

    /// The least that the balloon should hold.
    pub fn balloon(&self) -> u64 {
        if self.is_leaving || self.is_overridden() { 0 } else { self.leases.target() }
    }
}

/// The keeper's last attempt to read the VMM.
#[derive(Clone)]
pub(super) struct Latest {
    pub started: Instant,
    pub outcome: Result<Reading, String>,
    /// The operator's target for the balloon.
    pub operator: u64,
    /// The keeper has ended.
    pub is_last: bool,
}

impl ManagedGuest {
    pub(super) fn new(name: Name, rule: Rule, process: VmmProcess, changed: Changed) -> Self {
        let latest = Latest {
            started: Instant::now(),
            outcome: Err(String::new()),
            operator: 0,
            is_last: false,
        };
        Self {
            name,
            vmm: changed.endpoint().kind(),
            rule,
            has_passthrough: process.has_passthrough(),
            activity: DeviceActivity::new(&process),
            process: Arc::new(process),
            changed,
            wishes: Mutex::default(),
            wishes_changed: Notify::new(),
            latest: watch::Sender::new(latest),
            paging: Arc::default(),
        }
    }

    pub(super) fn wish(&self, change: impl FnOnce(&mut Wishes)) {
        change(&mut self.wishes.lock());
        self.wishes_changed.notify_one();
    }

    /// Fails in a dry run.
    pub fn require_allowed(&self) -> anyhow::Result<()> {
        self.changed.require_allowed()
    }

    /// Asks its VMM and the kernel. The counters of ebb's own balloon device are 0.
    pub async fn status(&self) -> anyhow::Result<Status> {
        let asked = Instant::now();
        let mut latest = self.latest.subscribe();
        self.wish(|wishes| wishes.asked = Some(asked));
        let Latest { outcome, operator, .. } =
            latest.wait_for(|latest| latest.started >= asked || latest.is_last).await?.clone();
        self.describe(&outcome.map_err(anyhow::Error::msg)?, operator).context("it has stopped")
    }

    pub(super) fn describe(&self, reading: &Reading, operator: u64) -> Option<Status> {
        let figures = self.process.figures()?;
        let cgroup = self.process.own_cgroup();
        let pinned = [
            (self.has_passthrough, Pinned::Passthrough),
            (figures.locked > reading.size / 2, Pinned::Locked),
            (figures.hugetlb > 0, Pinned::Hugetlb),
        ];
        let pinned = pinned.into_iter().find_map(|(applies, cause)| applies.then_some(cause));
        let balloon = reading.balloon.unwrap_or_default();
        let disk_io = reading.disk_io.or(figures.io);
        let (operator_protects, protected_bytes) =
            cgroup.as_ref().map_or((0, 0), |cgroup| self.changed.protection(cgroup));
        let wishes = self.wishes.lock();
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
            disk_full: None,
            saving: false,
            flushing: false,
            images: Vec::new(),
            idle_ms: self.activity.idle_time(&self.process, disk_io).as_millis().try_into().ok(),
            paging: self.paging.status(),
            discards: Default::default(),
            balloon: BalloonStatus {
                operator_bytes: operator,
                target_bytes: wishes.balloon().max(operator),
                actual_bytes: balloon.actual.min(reading.size),
                driver: reading
                    .balloon
                    .filter(|_| balloon.statistics.is_some() || balloon.statistics_period.is_none())
                    .map(|_| Driver {
                        reporting: balloon.in_use().reporting,
                        statistics: balloon.statistics.is_some(),
                        deflate_on_oom: balloon.in_use().deflate_on_oom,
                    }),
            },
            statistics: balloon.statistics,
            managed: Some(Managed {
                vmm: self.vmm,
                migrating: reading.is_migrating,
                pinned: pinned.is_some(),
                balloon_overridden: wishes.is_overridden(),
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

    /// These VMMs end no lease by themselves. The keeper ends one on the balloon, and the journal covers the others.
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
                self.changed.protect(cgroup.as_ref(), value.unwrap_or(0))
            }
            Setting::Growth => {
                Err(anyhow!("nothing would lift a limit if the service were killed"))
            }
            Setting::OomScore => self.changed.set_oom_score(value),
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

    /// Such a VMM leaves no sign of how it has ended.
    fn was_killed(&self) -> bool {
        true
    }

    fn is_withdrawn(&self) -> bool {
        self.wishes.lock().is_leaving
    }
}
