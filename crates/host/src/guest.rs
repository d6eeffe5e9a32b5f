//! All that the service knows of one guest. Its task writes this, and the budget and the metrics read it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use ebb_api::firecracker::State;
use ebb_api::{CachedImage, Charge, Explanation, GuestReport, LastDecision, Name, Status};
use ebb_reclaim::{
    Action, Claim, Controller, Decision, Estimate, HostState, Observation, Paging, Plan, Reason,
};

use crate::history::{History, comparison};
use crate::{Measurement, Process, Usage, Vmm};

/// Times are since the service started.
pub(crate) struct Guest {
    pub pid: u32,
    pub process: Arc<dyn Process>,
    pub vmm: Arc<dyn Vmm>,
    /// [`Process::cpu`] when the tick last read it.
    pub cpu: Duration,
    /// The VMM's last reply, and when it came.
    status: Option<(Status, Duration)>,
    /// Whether that reply is from the last poll.
    is_up: bool,
    pub measurement: Measurement,
    /// [`Process::resident`] at the last poll.
    pub resident: u64,
    /// `None` before the first poll.
    controller: Option<Controller>,
    /// The lease on its `memory.low` that its VMM has accepted.
    pub protected: u64,
    /// The `oom_score_adj` that the service has given it.
    pub oom_score: Option<u16>,
    /// What it cost at the last tick.
    pub charge: Charge,
    history: History,
    decisions: BTreeMap<(Action, Reason), u64>,
    reclaimed: BTreeMap<Action, u64>,
}

/// What one poll has found.
pub(crate) struct Poll {
    /// `None` if the VMM gave no usable reply.
    pub status: Option<Status>,
    pub measurement: Measurement,
    pub resident: u64,
    /// What offloading has freed since the poll before.
    pub offloaded: u64,
}

impl Guest {
    pub fn new(pid: u32, process: Arc<dyn Process>, vmm: Arc<dyn Vmm>) -> Self {
        // Prometheus sees no increase in a counter that first appears at 1, so those that alerts use start at 0.
        let back_offs = [Reason::Refaults, Reason::Stall, Reason::DiskReads, Reason::Distress];
        let alerted = back_offs.into_iter().map(|reason| (Action::BackOff, reason)).chain([
            (Action::Protect, Reason::Refaults),
            (Action::Protect, Reason::Stall),
            (Action::Release, Reason::NoProgress),
        ]);
        Self {
            pid,
            cpu: process.cpu().unwrap_or_default(),
            process,
            vmm,
            status: None,
            is_up: false,
            measurement: Measurement::default(),
            resident: 0,
            controller: None,
            protected: 0,
            oom_score: None,
            charge: Charge::default(),
            history: History::default(),
            decisions: alerted.map(|decision| (decision, 0)).collect(),
            reclaimed: [
                Action::DropLazy,
                Action::Trim,
                Action::Offload,
                Action::Park,
                Action::DropCache,
            ]
            .map(|action| (action, 0))
            .into(),
        }
    }

    /// The VMM's last reply, however old.
    pub fn last_status(&self) -> Option<&Status> {
        self.status.as_ref().map(|(status, _)| status)
    }

    /// The VMM's reply to the last poll.
    pub fn fresh_status(&self) -> Option<&Status> {
        self.last_status().filter(|_| self.is_up)
    }

    /// Its usage at the last poll, brought up to date by its present [`Process::resident`], and its images.
    pub fn usage(&self, resident: u64) -> (Usage, &[CachedImage]) {
        let polled = self.measurement.usage;
        let total = (polled.total + resident).saturating_sub(self.resident);
        let has_changed = resident.abs_diff(self.resident) >= 1 << 20;
        let present = has_changed.then(|| self.process.usage()).flatten().unwrap_or(polled);
        // What an image has cached beyond the guests' own cache is added to their total. Its figure may be newer or
        // older than this guest's poll, so the larger cache is taken, and no page is counted twice.
        let cache = present.cache.max(polled.cache);
        let images = self.last_status().map_or(&[][..], |status| &status.images);
        (Usage { total, cache, swapped: present.swapped }, images)
    }

    /// The page cache in its cgroup, less the images that other guests use too.
    pub fn droppable_cache(&self) -> u64 {
        self.measurement.usage.cache.saturating_sub(self.charge.shared_bytes)
    }

    /// Returns whether its `oom_score_adj` could be set. `None` restores the original.
    pub fn set_oom_score(&self, score: Option<u16>) -> bool {
        self.vmm
            .set_oom_score(score)
            .unwrap_or_else(|| Ok(self.process.set_oom_score(score)?))
            .is_ok()
    }

    pub fn estimate(&self) -> Estimate {
        self.controller.as_ref().map(Controller::estimate).unwrap_or_default()
    }

    /// `None` before the first poll.
    pub fn claim(&self) -> Option<Claim> {
        Some(self.controller.as_ref()?.estimate().claim)
    }

    /// The lazily freed memory that its VMM could drop.
    pub fn lazy(&self) -> u64 {
        let status = self.fresh_status().filter(|status| status.can_drop_lazy != Some(false));
        status.and_then(|status| status.lazy_free_bytes).unwrap_or(0).min(self.measurement.held)
    }

    /// Takes in a poll, and decides what to do next. `done` is the plan that was carried out since the last.
    /// Returns `None` for a guest whose minimum is not known yet, which must be left alone.
    pub fn update(
        &mut self,
        now: Duration,
        poll: Poll,
        done: &Plan,
        host: &HostState,
    ) -> Option<Plan> {
        let (held_before, lazy_before) = (self.measurement.held, self.lazy());
        let paged_out =
            |guest: &Self| guest.last_status().map(|status| status.paging.paged_out_bytes);
        let paged_out_before = paged_out(self);
        let was_trimming =
            self.last_status().is_some_and(|status| status.can_trim_itself() && status.paging.busy);
        self.is_up = poll.status.is_some();
        self.status = poll.status.map(|status| (status, now)).or(self.status.take());
        (self.measurement, self.resident) = (poll.measurement, poll.resident);

        // What the VMM's part of the plan has freed is judged by the kernel's figures.
        let fall = held_before.saturating_sub(self.measurement.held).saturating_sub(poll.offloaded);
        if done.drop_lazy {
            self.add_reclaimed(Action::DropLazy, lazy_before.saturating_sub(self.lazy()).min(fall));
        } else if done.balloon > 0 {
            self.add_reclaimed(Action::Trim, fall);
        } else if paged_out_before.is_some() && paged_out(self) > paged_out_before {
            self.add_reclaimed(Action::Park, fall);
        } else if done.trim_by_init || was_trimming {
            self.add_reclaimed(Action::Trim, fall);
        }

        let observation = self.observation(poll.offloaded);
        let controller = self.controller.get_or_insert_with(|| Controller::new(now, &observation));
        let plan = controller.step(now, &observation, host);
        self.status.is_some().then_some(plan)
    }

    fn observation(&self, offloaded: u64) -> Observation {
        let (measurement, status) = (&self.measurement, self.last_status());
        Observation {
            size: status.map_or(0, |status| status.memory_bytes),
            minimum: status.map_or(0, |status| status.min_memory_bytes),
            weight: status.map_or(1, |status| status.weight),
            held: measurement.held,
            lazy: self.lazy(),
            swapped: measurement.usage.swapped,
            faults: measurement.faults,
            stall: measurement.stall.unwrap_or_default(),
            cpu: measurement.cpu.saturating_sub(Duration::from_millis(
                status.map_or(0, |status| status.api_cpu_ms),
            )),
            disk_reads: status.and_then(|status| status.disk_read_bytes).unwrap_or(0),
            disk_writes: status.and_then(|status| status.disk_written_bytes).unwrap_or(0),
            cache: measurement.usage.cache,
            shared_cache: measurement.usage.cache.min(self.charge.shared_bytes),
            paging: Paging {
                is_available: self.fresh_status().is_some_and(|status| {
                    status.state == State::Running && status.obstacle().is_none()
                }),
                can_trim_itself: self.fresh_status().is_some_and(Status::can_trim_itself),
                is_busy: self.fresh_status().is_some_and(|status| status.paging.busy),
                paged_out: status.map_or(0, |status| status.paging.paged_out_bytes),
                woken_ago: self
                    .fresh_status()
                    .and_then(|status| status.paging.woken_ms_ago)
                    .map(Duration::from_millis),
            },
            offloaded,
            offload_obstacle: status.and_then(Status::obstacle).or(measurement.offload_obstacle),
            balloon_obstacle: self.fresh_status().and_then(Status::balloon_obstacle),
            balloon: self.fresh_status().and_then(Status::trimmable_balloon),
        }
    }

    /// Counts a decision, and returns whether it repeats the last.
    pub fn record(&mut self, now: Duration, decision: Decision) -> bool {
        *self.decisions.entry((decision.action, decision.reason)).or_default() += 1;
        self.history.record(now, decision)
    }

    pub fn explain(&self, now: Duration, is_dry_run: bool) -> Explanation {
        Explanation {
            activity: <&str>::from(self.estimate().claim.activity).into(),
            dry_run: is_dry_run,
            checks: self.controller.iter().flat_map(Controller::checks).map(comparison).collect(),
            decisions: self.history.report(now),
        }
    }

    pub fn add_reclaimed(&mut self, action: Action, bytes: u64) {
        *self.reclaimed.entry(action).or_default() += bytes;
    }

    pub fn report(
        &self,
        now: Duration,
        name: &Name,
        ceiling: Option<u64>,
        charge: Charge,
    ) -> GuestReport {
        let status = self.status.as_ref().filter(|_| self.is_up).map(|(status, received)| Status {
            statistics: status.statistics.map(|stats| stats.aged(now - *received)),
            uptime_seconds: status.uptime_seconds.saturating_add((now - *received).as_secs()),
            ..status.clone()
        });
        let estimate = self.estimate();
        GuestReport {
            name: name.to_string(),
            vmm: self.vmm.kind(),
            status,
            charge,
            trimmable: estimate.trimmable,
            parkable: estimate.parkable,
            workingset: self.measurement.workingset,
            stall: self.measurement.stall,
            major_faults: self.measurement.major_faults,
            refault_rate: estimate.refault_rate,
            working_set: estimate.working_set,
            activity: estimate.claim.activity.into(),
            ceiling,
            protected: self.protected,
            shortfall: estimate.shortfall,
            last_decision: self.history.last().map(|(decision, at)| LastDecision {
                action: <&str>::from(decision.action).into(),
                reason: <&str>::from(decision.reason).into(),
                age_seconds: (now - at).as_secs(),
            }),
            decisions: self
                .decisions
                .iter()
                .map(|(&(action, reason), &count)| (action.into(), reason.into(), count))
                .collect(),
            reclaimed: self
                .reclaimed
                .iter()
                .map(|(&action, &bytes)| (action.into(), bytes))
                .collect(),
        }
    }
}
