//! An ebb guest that the service has found by its process. The kernel says whose it is, and what its
//! VMM says is believed only as far as it can harm no other guest.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use ebb_api::{Client, ClientError, Ended, Explanation, Granted, Name, Order, Status};
use ebb_cgroup::Cgroup;
use parking_lot::Mutex;
use procfs::process::Process;

use super::users::UserLimits;
use crate::linux::{held, swapped};
use crate::managed::changes::ChangeTracker;
use crate::managed::journal::{Changes, Journal, Record};
use crate::{Service, Setting, Vmm};

/// The service keeps each status, and sends all of them in one reply.
const MAX_TEXT_CHARS: usize = 300;

/// A guest of ebb outside the service's runtime folder.
pub struct RegisteredGuest {
    /// The VMM's process ID.
    pub pid: u32,
    /// The ID of the VMM's real user.
    pub uid: u32,
    /// The name that its user knows it by.
    pub own_name: Name,
    client: Client,
    process: Process,
    limits: Arc<UserLimits>,
    tracker: ChangeTracker,
    /// What the guest has been granted, if that is less than it has asked for.
    cut_to: Mutex<Option<Granted>>,
    /// Whether the VMM cannot see its own process and cgroup, as in a jail.
    is_blind: AtomicBool,
    pub(super) is_withdrawn: AtomicBool,
}

impl RegisteredGuest {
    /// `name_for` makes the guest's name on the host from its user's ID. Returns `None` if that
    /// does, or if the process has ended.
    pub(super) fn open(
        pid: u32,
        own_name: Name,
        name_for: impl FnOnce(u32) -> Option<Name>,
        limits: Arc<UserLimits>,
        journal: Option<Arc<Journal>>,
    ) -> Option<Self> {
        let process = Process::new(pid.try_into().ok()?).ok()?;
        let uid = process.status().ok()?.ruid;
        let start_time = process.stat().ok()?.starttime;
        let record = Record { endpoint: None, pid, start_time, changes: Changes::default() };
        Some(Self {
            pid,
            uid,
            own_name,
            client: Client::of_process(name_for(uid)?, pid),
            process,
            limits,
            tracker: ChangeTracker::new(journal, record),
            cut_to: Mutex::default(),
            is_blind: AtomicBool::new(false),
            is_withdrawn: AtomicBool::new(false),
        })
    }

    /// The guest's name on the host.
    pub fn name(&self) -> &Name {
        self.client.name()
    }

    /// What `service` has decided about the guest, and what its user's limits have left it.
    pub fn explain(&self, service: &Service) -> Option<Explanation> {
        let granted = *self.cut_to.lock();
        Some(Explanation { granted, ..service.explain(self.name())? })
    }

    fn own_cgroup(&self) -> Option<Cgroup> {
        Cgroup::of(self.pid)?.owned_by(self.pid)
    }

    /// Cuts the status down to what its user may claim.
    fn restrict(&self, status: &mut Status) {
        let wanted = Granted { weight: status.weight, min_memory_bytes: status.min_memory_bytes };
        let granted = self.limits.grant(self.uid, self.pid, wanted);
        *self.cut_to.lock() = (granted != wanted).then_some(granted);
        status.weight = granted.weight;
        status.min_memory_bytes = granted.min_memory_bytes;
        // A claim about a file would change what its other users are charged.
        status.images.clear();
        // Only containerd, which is root, starts pods.
        status.pod = None;
        if let Some(text) = &mut status.cgroup_obstacle {
            *text = text.chars().take(MAX_TEXT_CHARS).collect();
        }
    }

    /// Sets `oom_score_adj`, unless the ID has passed to another process.
    fn set_oom_score(&self, score: Option<u64>) -> anyhow::Result<()> {
        if self.process.is_alive() { self.tracker.set_oom_score(score) } else { Ok(()) }
    }
}

#[async_trait]
impl Vmm for RegisteredGuest {
    fn pid(&self) -> Result<Option<i32>, ClientError> {
        self.client.pid()
    }

    async fn status(&self) -> Result<Status, ClientError> {
        let claimed = self.client.status().await?;
        let mut status =
            Status { name: self.name().to_string(), pid: self.pid, managed: None, ..claimed };
        self.is_blind.store(status.resident_bytes.is_none(), Relaxed);
        if status.resident_bytes.is_none()
            && let Ok(process) = self.process.status()
        {
            let own = self.own_cgroup();
            status.resident_bytes = held(&process);
            status.swapped_bytes = swapped(&process, own.as_ref());
            (status.min_memory_bytes, status.protected_bytes) =
                own.map_or((0, 0), |own| self.tracker.protection(&own));
        }
        self.restrict(&mut status);
        Ok(status)
    }

    async fn lease(
        &self,
        setting: Setting,
        value: Option<u64>,
        time: Duration,
    ) -> Result<(), ClientError> {
        let outcome = match setting {
            // A VMM that ignored this lease would outlive the others.
            Setting::OomScore => self.set_oom_score(value),
            Setting::Protection if self.is_blind.load(Relaxed) => {
                self.tracker.protect(value.and(self.own_cgroup()).as_ref(), value.unwrap_or(0))
            }
            _ => return Vmm::lease(&self.client, setting, value, time).await,
        };
        outcome.map_err(|error| ClientError::Refused(self.name().clone(), format!("{error:#}")))
    }

    async fn carry_out(&self, order: Order) -> Result<Ended, ClientError> {
        // The kernel's figures have all the CPU time of ebb's VMM.
        Ok(Ended { outside_cpu: Duration::ZERO, ..self.client.reclaim(order).await? })
    }

    async fn drop_lazy(&self) -> Result<(), ClientError> {
        self.client.drop_lazy().await
    }

    fn was_killed(&self) -> bool {
        false
    }

    fn uid(&self) -> Option<u32> {
        Some(self.uid)
    }

    fn takes_limit(&self) -> bool {
        !self.is_blind.load(Relaxed)
    }

    fn is_withdrawn(&self) -> bool {
        self.is_withdrawn.load(Relaxed)
    }
}

impl Drop for RegisteredGuest {
    fn drop(&mut self) {
        self.limits.release(self.uid, self.pid);
        if let Err(error) = self.set_oom_score(None).and(self.tracker.restore_cgroup_and_forget()) {
            tracing::warn!("{}: cannot undo the service's changes: {error:#}", self.name());
        }
    }
}
