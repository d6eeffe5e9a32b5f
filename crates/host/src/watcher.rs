//! One guest's task: look, decide, carry out, wait.

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_api::firecracker::State;
use ebb_api::{Client, Name, Status};
use ebb_cgroup::{Cgroup, Own, Swapping};
use ebb_reclaim::{Action, Balloon, Controller, Observation, Plan, Reason};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, watch};

use crate::discovery::find;
use crate::notices::Gap;
use crate::record::Record;
use crate::signals::{FaultCounter, Process, Signals};
use crate::{Service, kernel, protection};

/// Alarms do not bring looks closer together than this.
const LEAST_GAP: Duration = Duration::from_millis(500);
/// A monitor that is slower is judged by the kernel's figures alone. This is well within a lease.
const PATIENCE: Duration = Duration::from_secs(3);
/// More than any monitor allows.
const MAX_GUEST: u64 = 1 << 42;

pub(crate) struct Watcher {
    pub service: Arc<Service>,
    pub client: Client,
    pub process: Arc<Process>,
    /// Only one that the guest has to itself.
    pub cgroup: Option<Cgroup>,
    /// The last such, which is still known while the process ends.
    home: Option<Cgroup>,
    pub holds_balloon: bool,
    /// What its `memory.low` should be.
    pub protection: watch::Sender<u64>,
    was_silent: bool,
    stalls: Option<AsyncFd<File>>,
    may_reclaim: bool,
    /// Whether reclaim from its cgroup can override the host's swappiness.
    takes_swappiness: bool,
    pub swapping: Swapping,
    /// The monitor's last answer.
    status: Option<Status>,
    faults: FaultCounter,
    controller: Option<Controller>,
    /// The last observation, and what was done about it.
    pub last: (Observation, Plan),
}

pub(crate) async fn watch(service: Arc<Service>, name: Name, alarm: Arc<Notify>) {
    let mut is_stopping = service.is_stopping.subscribe();
    let client = Client::new(&service.runtime, name.clone());
    let process = tokio::select! {
        process = find(&service, &client) => process,
        _ = is_stopping.changed() => None,
    };
    let Some(process) = process.map(Arc::new) else { return };
    tracing::info!("{name}: found, as process {}", process.pid);
    service.with_record(&name, |record| *record = Some(Record::new(Arc::clone(&process))));
    let (protection, wanted) = watch::channel(0);
    let mut watcher = Watcher {
        service: Arc::clone(&service),
        client: Client::new(&service.runtime, name),
        process,
        cgroup: None,
        home: None,
        holds_balloon: false,
        protection,
        was_silent: false,
        stalls: None,
        may_reclaim: false,
        takes_swappiness: false,
        swapping: Swapping::Allowed,
        status: None,
        faults: FaultCounter::new(kernel::counts_only_recent_refaults()),
        controller: None,
        last: Default::default(),
    };
    let looks = async move {
        tokio::select! {
            () = watcher.run(&alarm) => watcher.part(),
            _ = is_stopping.changed() => watcher.hold_balloon(0).await,
        }
    };
    tokio::join!(looks, protection::keep(&service, &client, wanted));
}

impl Watcher {
    /// Returns when the guest has gone.
    async fn run(&mut self, alarm: &Notify) {
        loop {
            let looked_at = tokio::time::Instant::now();
            let Some(plan) = self.look().await else { return };
            if !self.service.options.is_dry_run {
                self.carry_out(&plan).await;
            }
            self.keep_under(plan.ceiling, looked_at + LEAST_GAP).await;
            tokio::select! {
                () = self.keep_under(plan.ceiling, looked_at + plan.next_look) => {}
                // A guest at its ceiling stalls and moves all the time.
                () = alarm.notified(), if plan.ceiling.is_none() => {}
                () = stalled(self.stalls.as_ref()), if plan.ceiling.is_none() => {}
            }
        }
    }

    fn part(&mut self) {
        tracing::info!("{}: gone", self.client.name());
        self.service.with_record(self.client.name(), Option::take);
        if let Some(cgroup) = self.home.take().filter(|_| !self.service.options.is_dry_run) {
            // A killed monitor stays in its cgroup until the kernel has freed its memory.
            let sweep = move || {
                for _ in 0..PATIENCE.as_secs() * 10 {
                    if !Own::sweep_beside(&cgroup) {
                        break;
                    }
                    std::thread::sleep(Duration::from_millis(100));
                }
            };
            tokio::task::spawn_blocking(sweep);
        }
    }

    pub fn record<T>(&self, act: impl FnOnce(&mut Record) -> T) -> T {
        self.service.with_record(self.client.name(), |record| {
            act(record.as_mut().expect("a guest has a record until it parts"))
        })
    }

    pub fn notice(&self, gap: Gap) {
        self.service.notices.say(gap, Some(self.client.name()));
    }

    /// `None` if the guest has gone.
    async fn look(&mut self) -> Option<Plan> {
        let answer = tokio::time::timeout(PATIENCE, self.client.status()).await;
        let is_silent = answer.is_err();
        let status = answer.ok().and_then(Result::ok).filter(is_sane);
        // Another guest has taken the name.
        if status.as_ref().zip(self.status.as_ref()).is_some_and(|(new, old)| new.pid != old.pid) {
            return None;
        }
        self.follow_cgroup(status.is_some());
        let resident = self.process.resident()?;
        let signals = Signals::read(&self.process, self.cgroup.as_ref())?;
        let is_up = status.is_some();
        if !std::mem::replace(&mut self.was_silent, is_silent) && is_silent {
            tracing::warn!(
                "{}: its monitor does not answer, so only the kernel's figures are used",
                self.client.name()
            );
        }
        self.status = status.clone().or(self.status.take());
        let seen = self.observe(&signals, status.as_ref());

        let now = self.service.started.elapsed();
        let around =
            self.service.surroundings(self.controller.as_ref().map(Controller::claim).as_ref());
        let controller = self.controller.get_or_insert_with(|| Controller::new(now, &seen));
        let mut plan = controller.step(now, &seen, &around);
        // Its minimum is not known yet.
        if self.status.is_none() {
            plan = Plan { next_look: LEAST_GAP, ..Plan::default() };
        }
        let refault_rate = controller.refault_rate();
        let (claim, working_set, shortfall) =
            (controller.claim(), controller.working_set(), controller.shortfall());

        let (before, done) = std::mem::replace(&mut self.last, (seen, plan.clone()));
        self.record(|record| {
            (record.is_up, record.signals, record.resident) = (is_up, signals, resident);
            (record.claim, record.working_set, record.shortfall) = (claim, working_set, shortfall);
            (record.refault_rate, record.cgroup) = (refault_rate, self.cgroup.clone());
            if let Some(status) = status {
                record.status = Some((status, Instant::now()));
            }
            if !around.is_dry_run {
                credit(record, &done, &before, &seen);
            }
            for &decision in &plan.decisions {
                record.note(self.client.name(), decision, around.is_dry_run);
            }
        });
        Some(plan)
    }

    /// The guest may be moved, or be given company, at any time.
    fn follow_cgroup(&mut self, is_up: bool) {
        let pid = self.process.pid;
        let found = Cgroup::of(pid).filter(|cgroup| cgroup.holds_only(pid));
        if found != self.cgroup {
            self.takes_swappiness = found.as_ref().is_some_and(Cgroup::takes_swappiness);
            self.may_reclaim =
                found.as_ref().is_some_and(|cgroup| cgroup.may_write("memory.reclaim"));
            let trigger = found.as_ref().and_then(|cgroup| cgroup.watch_stalls().ok());
            // SAFETY: a `File` owns one open descriptor for life, and this one is never replaced.
            let register =
                |file| unsafe { AsyncFd::register_with_interest(file, Interest::PRIORITY) };
            self.stalls = trigger.and_then(|file| register(file).ok());
            self.home = found.clone().or(self.home.take());
            self.cgroup = found;
        }
        if self.cgroup.is_none() {
            // A monitor is outside its cgroup for a moment at its start and at its end.
            if is_up && self.process.resident().is_some() {
                self.notice(Gap::OwnCgroup);
            }
        } else if !self.may_reclaim {
            self.notice(Gap::Reclaim);
        } else if self.stalls.is_none() {
            self.notice(Gap::Trigger);
        }
    }

    /// These settings can change at any time.
    fn offload_obstacle(&mut self) -> Option<Reason> {
        let Some(cgroup) = self.cgroup.as_ref().filter(|_| self.may_reclaim) else {
            return Some(Reason::NoCgroup);
        };
        self.swapping =
            if kernel::is_swappiness_zero() { Swapping::Forced } else { Swapping::Allowed };
        let gap = if self.swapping == Swapping::Forced && !self.takes_swappiness {
            Gap::Swappiness
        } else if cgroup.forbids_swap() {
            Gap::SwapLimit
        } else {
            return None;
        };
        self.notice(gap);
        Some(Reason::SwapForbidden)
    }

    /// `fresh` is this look's answer, if there was one.
    fn observe(&mut self, signals: &Signals, fresh: Option<&Status>) -> Observation {
        let driver = fresh.and_then(|status| status.balloon.driver);
        let is_safe = driver.is_some_and(|driver| driver.statistics && driver.deflate_on_oom);
        if driver.is_some() && !is_safe {
            self.notice(Gap::Balloon);
        }
        let offload_obstacle = self.offload_obstacle();
        let can_drop_lazy = fresh.is_none_or(|status| status.can_drop_lazy != Some(false));
        if !can_drop_lazy {
            self.notice(Gap::LazyDrop);
        }
        let known = |read: fn(&Status) -> u64| self.status.as_ref().map_or(0, read);
        Observation {
            size: known(|status| status.memory_bytes),
            minimum: known(|status| status.min_memory_bytes),
            weight: self.status.as_ref().map_or(1, |status| status.weight),
            held: signals.usage.held,
            lazy: fresh
                .filter(|_| can_drop_lazy)
                .and_then(|status| status.lazy_free_bytes)
                .unwrap_or(0)
                .min(signals.usage.held),
            swapped: signals.usage.swapped,
            faults: self.faults.update(signals),
            stall: signals.stall.unwrap_or_default(),
            cpu: signals.cpu,
            disk_reads: known(|status| status.disk_read_bytes.unwrap_or(0)),
            offloaded: self.record(|record| record.offloaded()),
            offload_obstacle,
            balloon: fresh
                .filter(|status| is_safe && status.state == State::Running)
                .and_then(balloon),
        }
    }
}

/// A monitor's figures go into sums, which must not overflow.
fn is_sane(status: &Status) -> bool {
    status.memory_bytes <= MAX_GUEST
        && status.min_memory_bytes <= status.memory_bytes
        && status.balloon.actual_bytes <= status.memory_bytes
}

fn balloon(status: &Status) -> Option<Balloon> {
    let statistics = status.statistics?;
    Some(Balloon {
        actual: status.balloon.actual_bytes,
        age: Duration::from_millis(statistics.age_ms),
        available: statistics.available_bytes?,
        cache: statistics.cache_bytes.unwrap_or(0),
        swap_out: statistics.swap_out_bytes.unwrap_or(0),
        oom_kills: statistics.oom_kills.unwrap_or(0),
    })
}

/// Counts what the monitor's part of the last plan has freed, by the kernel's figures.
fn credit(record: &mut Record, done: &Plan, before: &Observation, after: &Observation) {
    let fall =
        before.held.saturating_sub(after.held).saturating_sub(after.offloaded - before.offloaded);
    if done.drop_lazy {
        record.add_reclaimed(Action::DropLazy, before.lazy.saturating_sub(after.lazy).min(fall));
    } else if done.balloon > 0 {
        record.add_reclaimed(Action::Trim, fall);
    }
}

/// Waits for the kernel to say that the guest has stalled.
async fn stalled(trigger: Option<&AsyncFd<File>>) {
    if let Some(trigger) = trigger
        && let Ok(mut event) = trigger.ready(Interest::PRIORITY).await
    {
        return event.clear_ready();
    }
    std::future::pending().await
}
