//! One guest's task: poll, decide, carry the plan out, wait. A request that fails is made again with the next plan.

use std::sync::Arc;
use std::time::Duration;

use ebb_api::firecracker::State;
use ebb_api::{ClientError, Name, Status};
use ebb_reclaim::{Action, Decision, FetchLimit, LEASE_TIME, Plan};
use ebb_units::Size;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::guest::{Guest, Poll};
use crate::shared::Shared;
use crate::{FETCH_LIMIT_TIME, Gap, Process, Vmm, history, protection};

/// How soon a guest whose process could not be found is tried again.
const ATTACH_RETRY: Duration = Duration::from_secs(10);
/// Alarms do not bring two polls closer together than this.
const MIN_POLL_PERIOD: Duration = Duration::from_millis(500);
/// A VMM that is slower is judged by the kernel's figures alone. This is well within a lease.
const STATUS_TIMEOUT: Duration = Duration::from_secs(3);
/// One that is being trimmed gets longer, since a late reply on a busy host would end the trim.
const TRIM_STATUS_TIMEOUT: Duration = Duration::from_secs(6);
/// How often a guest at its ceiling is brought back under it.
const CEILING_PERIOD: Duration = Duration::from_millis(100);
/// The most that is reclaimed in one call, so that the guest and the swap are checked again soon.
const MAX_RECLAIM: u64 = 64 << 20;
/// Larger than any guest can be.
const MAX_GUEST_SIZE: u64 = 1 << 42;

struct Watcher<'a> {
    shared: &'a Shared,
    name: &'a Name,
    vmm: &'a dyn Vmm,
    process: Arc<dyn Process>,
    /// What the guest's `memory.low` should be.
    protection: watch::Sender<u64>,
    /// The lease on its balloon that was last asked for.
    balloon: u64,
    may_hold_balloon: bool,
    /// The fetch limit that the VMM was last given, what it had fetched by then, and when to renew the limit.
    fetch_limit: Option<((FetchLimit, u64), Instant)>,
    was_silent: bool,
    /// What offloading has freed since the last poll.
    offloaded: u64,
}

/// Manages a guest until it has gone or the service stops. `alarm` brings its next poll forward.
pub(crate) async fn watch(shared: Arc<Shared>, name: Name, vmm: Arc<dyn Vmm>, alarm: Arc<Notify>) {
    let (shared, name, handle, vmm) = (&*shared, &name, &vmm, &*vmm);
    let mut is_stopping = shared.is_stopping.subscribe();
    let process = tokio::select! {
        process = attach(shared, name, handle) => process,
        _ = is_stopping.changed() => None,
    };
    let Some(process) = process else { return };
    let (protection, wanted) = watch::channel(0);
    let mut watcher = Watcher {
        shared,
        name,
        vmm,
        process,
        protection,
        balloon: 0,
        may_hold_balloon: false,
        fetch_limit: None,
        was_silent: false,
        offloaded: 0,
    };
    let polls = async move {
        tokio::select! {
            () = watcher.run(&alarm) => watcher.detach(),
            _ = is_stopping.changed() => {
                watcher.set_balloon(0).await;
                watcher.limit_fetching(None).await;
            }
        }
    };
    tokio::join!(polls, protection::renew(shared, name, vmm, wanted));
}

/// Finds the VMM's process, and adds the guest to the service. Returns `None` if the guest has gone.
async fn attach(shared: &Shared, name: &Name, vmm: &Arc<dyn Vmm>) -> Option<Arc<dyn Process>> {
    let is_known = |pid| shared.state.lock().guests.values().any(|guest| guest.pid == pid);
    let mut has_warned = false;
    loop {
        let problem = match vmm.pid().map(|pid| u32::try_from(pid?).ok()) {
            Err(ClientError::NotRunning(_)) => return None,
            Err(error) => Some(error.to_string()),
            Ok(None) => Some(format!("{name} is in another PID namespace")),
            // This is a second name for a guest.
            Ok(Some(pid)) if is_known(pid) => None,
            Ok(Some(pid)) => match shared.kernel.open(pid) {
                Err(error) => Some(format!("cannot read /proc/{pid} for {name}: {error}")),
                Ok(process) => {
                    tracing::info!("{name}: found, as process {pid}");
                    shared.state.lock().guests.insert(
                        name.clone(),
                        Guest::new(pid, Arc::clone(&process), Arc::clone(vmm)),
                    );
                    return Some(process);
                }
            },
        };
        if let Some(problem) = problem.filter(|_| !std::mem::replace(&mut has_warned, true)) {
            tracing::warn!(
                "{problem}; it is left out until `ebb host` runs beside it, as root or as its user"
            );
        }
        sleep(ATTACH_RETRY).await;
    }
}

impl Watcher<'_> {
    /// Returns when the guest has gone.
    async fn run(&mut self, alarm: &Notify) {
        let mut done = Plan::default();
        loop {
            let polled_at = Instant::now();
            let Some(plan) = self.poll(&done).await else { return };
            // A guest at its ceiling stalls and changes size all the time, so its alarms mean nothing.
            let (next_poll, takes_alarms) = (polled_at + plan.next_poll, plan.ceiling.is_none());
            if !self.shared.is_dry_run {
                self.carry_out(&plan).await;
                done = plan;
            }
            self.hold_ceiling(done.ceiling, polled_at + MIN_POLL_PERIOD).await;
            let process = Arc::clone(&self.process);
            tokio::select! {
                biased;
                () = alarm.notified(), if takes_alarms => {}
                () = process.stalled(), if takes_alarms => {}
                () = self.hold_ceiling(done.ceiling, next_poll) => {}
            }
        }
    }

    fn detach(&self) {
        let mut state = self.shared.state.lock();
        let held = state.guests.remove(self.name).map_or(0, |guest| guest.measurement.held);
        let is_likely =
            || self.vmm.was_killed() && state.kills.has_unexplained(&*self.shared.kernel);
        if self.process.was_oom_killed().unwrap_or_else(is_likely) {
            state.kills.add_guest();
            tracing::error!(
                "{}: ended by the host's OOM killer, when last seen holding {}; add swap, or run fewer guests",
                self.name,
                Size(held)
            );
        } else {
            tracing::info!("{}: gone", self.name);
        }
        drop(state);
        if !self.shared.is_dry_run {
            self.process.clean_up();
        }
    }

    /// Returns `None` if the guest has gone.
    async fn poll(&mut self, done: &Plan) -> Option<Plan> {
        if self.vmm.is_withdrawn() {
            return None;
        }
        let patience =
            if self.balloon > 0 && !self.was_silent { TRIM_STATUS_TIMEOUT } else { STATUS_TIMEOUT };
        let reply = timeout(patience, self.vmm.status()).await;
        let is_silent = reply.is_err();
        let status = reply.ok().and_then(Result::ok).filter(is_plausible);
        let known_pid =
            self.shared.with_guest(self.name, |guest| Some(guest.last_status()?.pid))?;
        if status.as_ref().zip(known_pid).is_some_and(|(status, pid)| status.pid != pid) {
            // Another guest has taken the name.
            return None;
        }
        let (measurement, resident) = (self.process.measure()?, self.process.resident()?);
        if !std::mem::replace(&mut self.was_silent, is_silent) && is_silent {
            tracing::warn!(
                "{}: its VMM does not answer, so only the kernel's figures are used",
                self.name
            );
        }
        self.warn_of_gaps(&measurement.gaps, status.as_ref());

        let poll =
            Poll { status, measurement, resident, offloaded: std::mem::take(&mut self.offloaded) };
        let (now, host) = (self.shared.now(), self.shared.host_state(self.name));
        let plan =
            self.shared.with_guest(self.name, |guest| guest.update(now, poll, done, &host))?;
        let plan = plan.unwrap_or(Plan { next_poll: MIN_POLL_PERIOD, ..Plan::default() });
        plan.decisions.iter().for_each(|&decision| self.report(now, decision));
        Some(plan)
    }

    fn warn_of_gaps(&self, of_process: &[Gap], status: Option<&Status>) {
        if self.vmm.kind().is_some() {
            // The remedies for its settings depend on its VMM, and `ebb doctor` has those.
            let of_host = of_process.iter().filter(|&&gap| gap != Gap::OwnCgroup);
            return of_host.for_each(|&gap| self.shared.notices.warn_once(gap, Some(self.name)));
        }
        // A VMM is outside its cgroup for a moment at its start and at its end, when it does not answer either.
        let of_process =
            of_process.iter().copied().filter(|&gap| gap != Gap::OwnCgroup || status.is_some());
        let of_vmm = status.into_iter().flat_map(|status| {
            let cannot_drop = status.can_drop_lazy == Some(false) && status.state == State::Running;
            [
                (status.can_trim() == Some(false)).then_some(Gap::Balloon),
                cannot_drop.then_some(Gap::LazyDrop),
            ]
        });
        of_process
            .chain(of_vmm.flatten())
            .for_each(|gap| self.shared.notices.warn_once(gap, Some(self.name)));
    }

    /// Counts a decision and logs it. One that repeats the last is logged only for debugging.
    fn report(&self, now: Duration, decision: Decision) {
        let is_repeat =
            self.shared.with_guest(self.name, |guest| guest.record(now, decision)) == Some(true);
        let Decision { action, reason, .. } = decision;
        let would = if self.shared.is_dry_run { "would " } else { "" };
        let line = format_args!("{}: {would}{}", self.name, history::describe(decision));
        let labels: [&str; 2] = [action.into(), reason.into()];
        if is_repeat && action != Action::BackOff {
            tracing::debug!(action = %labels[0], reason = %labels[1], "{line}");
        } else {
            tracing::info!(action = %labels[0], reason = %labels[1], "{line}");
        }
        if let Some(listener) = &self.shared.state.lock().listener {
            listener(self.name, decision);
        }
    }

    async fn carry_out(&mut self, plan: &Plan) {
        let state =
            |guest: &mut Guest| (guest.measurement.has_own_cgroup, guest.fresh_status().is_some());
        let (has_own_cgroup, is_up) = self.shared.with_guest(self.name, state).unwrap_or_default();
        let protect = if has_own_cgroup { plan.protect } else { 0 };
        self.protection.send_if_modified(|wanted| std::mem::replace(wanted, protect) != protect);
        // Requests to a VMM that has just failed to answer would only delay the rest of the plan.
        if is_up {
            self.set_balloon(plan.balloon).await;
            if plan.trim_by_init {
                self.vmm.start_trim();
            }
            if plan.drop_lazy {
                succeeded(self.vmm.drop_lazy().await);
            }
            self.limit_fetching(plan.fetch).await;
            if plan.page_out {
                succeeded(self.vmm.page_out().await);
            }
        }
        if plan.drop_cache > 0 {
            let freed = self.process.drop_cache(plan.drop_cache).await;
            self.count_reclaimed(Action::DropCache, freed);
        }
        self.reclaim(plan.offload).await;
    }

    async fn set_balloon(&mut self, bytes: u64) {
        self.balloon = bytes;
        // A request that fails may still have taken effect.
        self.may_hold_balloon |= bytes > 0;
        if self.may_hold_balloon && succeeded(self.vmm.lease_balloon(bytes).await) {
            self.may_hold_balloon = bytes > 0;
        }
    }

    /// The VMM counts the limit down as it fetches, so it is set again after that too.
    async fn limit_fetching(&mut self, limit: Option<FetchLimit>) {
        let fetched = |guest: &mut Guest| Some(guest.last_status()?.paging.fetched_bytes);
        let wanted = limit.zip(self.shared.with_guest(self.name, fetched).flatten());
        let is_due = self.fetch_limit.is_some_and(|(_, due)| Instant::now() >= due);
        if (is_due || wanted != self.fetch_limit.map(|(given, _)| given))
            && succeeded(self.vmm.limit_fetching(limit).await)
        {
            self.fetch_limit = wanted.zip(Some(Instant::now() + FETCH_LIMIT_TIME * 2 / 3));
        }
    }

    /// Keeps the guest under `ceiling` until `deadline`. No limit is set in the kernel, so none can be left behind.
    async fn hold_ceiling(&mut self, ceiling: Option<u64>, deadline: Instant) {
        if let Some(ceiling) = ceiling {
            // The VMM may be dropping its lazily freed memory at this moment.
            let limit =
                ceiling + self.shared.with_guest(self.name, |guest| guest.lazy()).unwrap_or(0);
            loop {
                let (started, excess) =
                    (Instant::now(), self.process.held().unwrap_or(0).saturating_sub(limit));
                self.reclaim(excess).await;
                let next = started
                    + if excess > 2 * MAX_RECLAIM { CEILING_PERIOD / 10 } else { CEILING_PERIOD };
                if Instant::now().max(next) >= deadline {
                    break;
                }
                sleep_until(next).await;
            }
        }
        sleep_until(deadline).await;
    }

    async fn reclaim(&mut self, bytes: u64) {
        if bytes == 0 {
            return;
        }
        // On a busy host this can take longer than a lease lasts.
        let keep_balloon = async {
            loop {
                sleep(LEASE_TIME / 4).await;
                if self.balloon > 0 && !self.was_silent {
                    succeeded(self.vmm.lease_balloon(self.balloon).await);
                }
            }
        };
        let freed = tokio::select! {
            freed = self.process.reclaim(bytes.min(MAX_RECLAIM)) => freed,
            never = keep_balloon => never,
        };
        self.offloaded += self.count_reclaimed(Action::Offload, freed);
    }

    fn count_reclaimed(&self, action: Action, freed: std::io::Result<u64>) -> u64 {
        let freed = freed
            .inspect_err(|error| tracing::debug!("{}: cannot reclaim: {error}", self.name))
            .unwrap_or(0);
        self.shared.with_guest(self.name, |guest| guest.add_reclaimed(action, freed));
        freed
    }
}

fn succeeded(outcome: Result<(), ClientError>) -> bool {
    outcome.inspect_err(|error| tracing::debug!("{error}")).is_ok()
}

/// A VMM's figures go into sums, which must not overflow.
fn is_plausible(status: &Status) -> bool {
    status.memory_bytes <= MAX_GUEST_SIZE
        && status.min_memory_bytes <= status.memory_bytes
        && status.images.iter().all(|image| image.cached_bytes <= MAX_GUEST_SIZE)
        && status.balloon.actual_bytes <= status.memory_bytes
}
