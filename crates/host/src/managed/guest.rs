//! A guest of another VMM, as the service and the commands see it. It offers the leases that ebb's own VMM does.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use ebb_api::firecracker::State;
use ebb_api::{BalloonStatus, ClientError, Driver, Holder, Managed, Name, Status, VmmKind};
use ebb_reclaim::{FetchLimit, LEASE_TIME};
use parking_lot::Mutex;
use strum::VariantArray;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use super::advice::{self, Pinned};
use super::changes::Changed;
use super::monitor::Reading;
use super::parking::Parking;
use super::process::VmmProcess;
use super::rules::Rule;
use crate::Vmm;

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
    pub(super) parking: Arc<Parking>,
}

/// What is wanted of a guest's keeper.
#[derive(Default)]
pub(super) struct Wishes {
    /// Each is an amount, and when it expires.
    pub leases: [Option<(u64, Instant)>; Holder::VARIANTS.len()],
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

    pub fn live_leases(&self) -> impl Iterator<Item = (u64, Instant)> {
        let leases =
            self.leases.into_iter().flatten().filter(|_| !self.is_leaving && !self.is_overridden());
        leases.filter(|&(_, expires)| expires > Instant::now())
    }

    /// The least that the balloon should hold.
    pub fn balloon(&self) -> u64 {
        self.live_leases().map(|(bytes, _)| bytes).max().unwrap_or(0)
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
            process: Arc::new(process),
            changed,
            wishes: Mutex::default(),
            wishes_changed: Notify::new(),
            latest: watch::Sender::new(latest),
            parking: Arc::default(),
        }
    }

    pub(super) fn wish(&self, change: impl FnOnce(&mut Wishes)) {
        change(&mut self.wishes.lock());
        self.wishes_changed.notify_one();
    }

    /// Has the balloon hold at least `bytes` for a time. An amount of 0 gives the lease up.
    pub fn lease(&self, holder: Holder, bytes: u64, time: Duration) -> anyhow::Result<()> {
        if bytes > 0 {
            self.changed.require_allowed()?;
        }
        let mut wishes = self.wishes.lock();
        let before = wishes.balloon();
        wishes.leases[holder as usize] = Some((bytes, Instant::now() + time));
        if wishes.balloon() != before {
            self.wishes_changed.notify_one();
        }
        Ok(())
    }

    /// Asks its VMM and the kernel. The counters of ebb's own balloon device are 0.
    pub async fn status(&self) -> anyhow::Result<Status> {
        let (asked, mut latest) = (Instant::now(), self.latest.subscribe());
        self.wish(|wishes| wishes.asked = Some(asked));
        let Latest { outcome, operator, .. } =
            latest.wait_for(|latest| latest.started >= asked || latest.is_last).await?.clone();
        self.describe(&outcome.map_err(anyhow::Error::msg)?, operator).context("it has stopped")
    }

    pub(super) fn describe(&self, reading: &Reading, operator: u64) -> Option<Status> {
        let (figures, cgroup) = (self.process.figures()?, self.process.own_cgroup());
        let pinned = [
            (self.has_passthrough, Pinned::Passthrough),
            (figures.locked > reading.size / 2, Pinned::Locked),
            (figures.hugetlb > 0, Pinned::Hugetlb),
        ];
        let pinned = pinned.into_iter().find_map(|(applies, cause)| applies.then_some(cause));
        let (balloon, disk_io) =
            (reading.balloon.unwrap_or_default(), reading.disk_io.or(figures.io));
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
            paging: self.parking.status(),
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

    async fn lease_balloon(&self, bytes: u64) -> Result<(), ClientError> {
        self.lease(Holder::Policy, bytes, LEASE_TIME).map_err(|error| self.refusal(error))
    }

    async fn lease_protection(&self, bytes: u64) -> Result<(), ClientError> {
        let cgroup = self.process.own_cgroup().filter(|_| bytes > 0 && !self.is_withdrawn());
        self.changed.protect(cgroup.as_ref(), bytes).map_err(|error| self.refusal(error))
    }

    /// These VMMs free nothing lazily.
    async fn drop_lazy(&self) -> Result<(), ClientError> {
        Ok(())
    }

    async fn page_out(&self) -> Result<(), ClientError> {
        self.start_page_out().map_err(|error| self.refusal(error))
    }

    async fn limit_fetching(&self, limit: Option<FetchLimit>) -> Result<(), ClientError> {
        self.parking.limit_fetching(limit.map(|limit| limit.bytes));
        Ok(())
    }

    fn kind(&self) -> Option<VmmKind> {
        Some(self.vmm)
    }

    fn set_oom_score(&self, score: Option<u16>) -> Option<anyhow::Result<()>> {
        Some(self.changed.set_oom_score(score.filter(|_| !self.is_withdrawn())))
    }

    /// Such a VMM leaves no sign of how it has ended.
    fn was_killed(&self) -> bool {
        true
    }

    fn is_withdrawn(&self) -> bool {
        self.wishes.lock().is_leaving
    }
}
