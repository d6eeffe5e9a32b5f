//! The task that the service runs for each guest. It polls the VMM, carries out orders and renews
//! leases, as the service's loop tells it to through the guest's [`Mailbox`].

use std::sync::Arc;
use std::time::Duration;

use ebb_api::firecracker::State;
use ebb_api::{ClientError, Ended, Name, Order, Status};
use ebb_reclaim::{Action, Outcome, Reason, Task};
use ebb_units::Size;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::adapter::MAX_GUEST_SIZE;
use crate::guest::{Guest, Mailbox};
use crate::shared::{self, Shared};
use crate::timing::TICK;
use crate::{Freed, Gap, Process, Vmm, leases};

/// How soon a guest whose process could not be found is tried again.
const ATTACH_RETRY: Duration = Duration::from_secs(10);
/// How long a poll waits for the VMM. Without a reply, the service goes by the kernel's figures
/// alone.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// A VMM has dropped all of its lazily freed memory once its size has not fallen in this time.
const DROP_PERIOD: Duration = Duration::from_millis(250);

struct GuestTask<'a> {
    shared: &'a Shared,
    name: &'a Name,
    vmm: &'a dyn Vmm,
    process: Arc<dyn Process>,
}

/// Manages a guest until it has gone or the service stops.
pub(crate) async fn run(shared: Arc<Shared>, name: Name, vmm: Arc<dyn Vmm>) {
    let mut is_stopping = shared.is_stopping.subscribe();
    let found = tokio::select! {
        found = find_process(&shared, &name, &*vmm) => found,
        _ = is_stopping.changed() => None,
    };
    let Some((pid, process)) = found else { return };
    let poll_due = Arc::new(Notify::new());
    let (orders, mut inbox) = mpsc::unbounded_channel();
    let (leases, requested_leases) = watch::channel(Default::default());
    let mailbox = Mailbox { poll: Arc::clone(&poll_due), orders, leases };
    let guest = Guest::new(shared.now(), pid, Arc::clone(&process), Arc::clone(&vmm), mailbox);
    shared.state.lock().guests.insert(name.clone(), guest);

    let task = GuestTask { shared: &shared, name: &name, vmm: &*vmm, process };
    let polls = async {
        while task.poll().await.is_some() {
            poll_due.notified().await;
        }
    };
    let orders = async {
        while let Some(order) = inbox.recv().await {
            task.carry_out(order).await;
        }
    };
    // Removing the guest from the service drops its mailbox, which makes `leases::renew` give up
    // its leases and return.
    let work = async {
        tokio::select! {
            () = polls => task.detach(),
            () = orders => {}
            _ = is_stopping.changed() => drop(shared.state.lock().guests.remove(&name)),
        }
    };
    let on_protected = |bytes| {
        shared.with_guest(&name, |guest| guest.protected = bytes);
    };
    let renewals =
        leases::renew(&name, &*vmm, requested_leases, &shared.gap_warnings, on_protected);
    tokio::join!(work, renewals);
}

/// Finds the VMM's process. Returns `None` if the guest has gone.
async fn find_process(
    shared: &Shared,
    name: &Name,
    vmm: &dyn Vmm,
) -> Option<(u32, Arc<dyn Process>)> {
    let is_known = |pid| shared.state.lock().guests.values().any(|guest| guest.pid == pid);
    let mut has_warned = false;
    loop {
        let problem = match vmm.pid().map(|pid| u32::try_from(pid?).ok()) {
            Err(ClientError::NotRunning(_)) => return None,
            Err(error) => Some(error.to_string()),
            Ok(None) => Some(format!("{name} is in another PID namespace")),
            // The service manages this process already, under another name.
            Ok(Some(pid)) if is_known(pid) => None,
            Ok(Some(pid)) => match shared.kernel.open(pid) {
                Err(error) => Some(format!("cannot read /proc/{pid} for {name}: {error}")),
                Ok(process) => {
                    tracing::info!("{name}: found, as process {pid}");
                    return Some((pid, process));
                }
            },
        };
        if let Some(problem) = problem
            && !has_warned
        {
            has_warned = true;
            tracing::warn!(
                "{problem}; it is left out until `ebb host` runs beside it, as root or as its user"
            );
        }
        sleep(ATTACH_RETRY).await;
    }
}

impl GuestTask<'_> {
    /// Removes a guest that has gone from the service, and logs whether the OOM killer has ended
    /// it.
    fn detach(&self) {
        let mut state = self.shared.state.lock();
        let held = state.guests.remove(self.name).map_or(0, |guest| guest.measurement.held);
        let is_likely_oom_kill =
            || self.vmm.was_killed() && state.oom_kills.has_unexplained(&*self.shared.kernel);
        if self.process.was_oom_killed().unwrap_or_else(is_likely_oom_kill) {
            state.oom_kills.add_guest();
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

    /// Runs `work`, and returns its result with the CPU time that the VMM has used meanwhile.
    async fn timed<T>(&self, work: impl Future<Output = T>) -> (T, Duration) {
        let cpu = || self.process.cpu().unwrap_or_default();
        let before = cpu();
        let result = work.await;
        (result, cpu().saturating_sub(before))
    }

    /// Asks the VMM for its status, and records the reply and a new measurement. Returns `None` if
    /// the guest has gone.
    async fn poll(&self) -> Option<()> {
        if self.vmm.is_withdrawn() {
            return None;
        }
        let (reply, cpu) = self.timed(timeout(STATUS_TIMEOUT, self.vmm.status())).await;
        let has_timed_out = reply.is_err();
        let status = reply.ok().and_then(Result::ok).filter(is_plausible);
        let now = self.shared.now();
        let state = &mut *self.shared.state.lock();
        let guest = state.guests.get_mut(self.name)?;
        if status.as_ref().zip(guest.last_status()).is_some_and(|(new, old)| new.pid != old.pid) {
            // Another guest has taken the name. This task ends, and the loop starts a new one for
            // that guest.
            return None;
        }
        guest.measure(now, state.swap.latency)?;
        let had_timed_out = std::mem::replace(&mut guest.has_timed_out, has_timed_out);
        if has_timed_out && !had_timed_out {
            tracing::warn!(
                "{}: its VMM does not answer, so only the kernel's figures are used",
                self.name
            );
        }
        self.warn_of_gaps(&guest.measurement.gaps, status.as_ref());
        guest.last_active.record_poll(now, status.as_ref(), cpu);
        if !guest.is_cpu_exempt {
            guest.last_active.exempt_cpu(cpu);
        }
        guest.is_up = status.is_some();
        guest.polled_at = Some(now);
        guest.polled_size = guest.size();
        if let Some(status) = status {
            guest.status = Some((status, now));
        }
        Some(())
    }

    /// Warns of the gaps that the measurement and the VMM's status show.
    fn warn_of_gaps(&self, measured: &[Gap], status: Option<&Status>) {
        let warn = |gap| self.shared.gap_warnings.warn_once(gap, Some(self.name));
        // How to fix the cgroup or the balloon of a managed guest depends on its VMM, so those gaps
        // are left to `ebb doctor`.
        let ebb_status = status.filter(|_| self.vmm.kind().is_none());
        for &gap in measured {
            // ebb's VMM is outside its cgroup for a moment as it starts and as it ends. It does not
            // answer then, so a missing cgroup counts only if there is a status.
            if gap != Gap::OwnCgroup || ebb_status.is_some() {
                warn(gap);
            }
        }
        let Some(status) = ebb_status else { return };
        if status.balloon.can_trim() == Some(false) {
            warn(Gap::Balloon);
        }
        if status.can_drop_lazy == Some(false) && status.state == State::Running {
            warn(Gap::LazyDrop);
        }
    }

    /// Carries out an order, and tells the policy what it has freed and cost, going by the kernel's
    /// figures. Returns `None` if the guest has gone.
    async fn carry_out(&self, task: Task) -> Option<()> {
        let Order { action, bytes, .. } = task.order;
        let outcome = match action {
            Action::Offload => self.outcome_of(self.process.offload(bytes).await),
            Action::DropCache => {
                let freed = self.process.drop_cache(bytes).await;
                // Only the VMM can say how much of the guest's images is still cached.
                self.poll().await?;
                self.outcome_of(freed)
            }
            _ => self.carry_out_in_vmm(task).await?,
        };
        let Outcome { ended: Ended { reason, .. }, freed, cpu } = outcome;
        tracing::debug!(
            ?action,
            ?reason,
            ?cpu,
            "{}: an order has freed {}",
            self.name,
            Size(freed)
        );
        let now = self.shared.now();
        let state = &mut *self.shared.state.lock();
        let shared::State { guests, policy, swap, .. } = state;
        let guest = guests.get_mut(self.name)?;
        guest.measure(now, swap.latency)?;
        // The order explains the fall in size, so that must not make the last poll look out of
        // date.
        guest.polled_size = guest.polled_size.min(guest.size());
        guest.is_cpu_exempt = false;
        let seen = guest.observation(now);
        policy.observe(now, &mut guest.account, seen);
        policy.finish(now, &mut guest.account, outcome);
        guest.decision_log.add_outcome(action, outcome);
        self.shared.order_ended.notify_one();
        Some(())
    }

    /// Converts the result of a write to `memory.reclaim`. A failure counts as having freed
    /// nothing.
    fn outcome_of(&self, freed: std::io::Result<Freed>) -> Outcome {
        let freed =
            freed.inspect_err(|error| tracing::debug!("{}: cannot reclaim: {error}", self.name));
        let Freed { bytes, cpu } = freed.unwrap_or_default();
        Outcome { ended: Reason::Done.into(), freed: bytes, cpu }
    }

    /// Has the VMM carry out a trim, a park or a drop of lazily freed memory.
    async fn carry_out_in_vmm(&self, Task { order, timeout: limit, .. }: Task) -> Option<Outcome> {
        let before = self.process.measure()?;
        let is_cpu_exempt = order.idle_ms.is_some() && order.action != Action::DropLazy;
        self.shared.with_guest(self.name, |guest| guest.is_cpu_exempt = is_cpu_exempt);
        let work = async {
            match order.action {
                Action::DropLazy => self.drop_lazy().await,
                _ => self.vmm.carry_out(order).await,
            }
        };
        let work_in_time = async {
            tokio::select! {
                ended = work => ended,
                () = self.until_overdue_in_deficit(limit) => Ok(Reason::NoProgress.into()),
            }
        };
        let (ended, cpu) = self.timed(work_in_time).await;
        let ended = ended.unwrap_or_else(|error| {
            tracing::debug!("{error}");
            Reason::Unresponsive.into()
        });
        let after = self.process.measure()?;
        // A trim also discards pages that are in swap, which frees their share of zram.
        let out_of_zram = match before.usage.swapped.saturating_sub(after.usage.swapped) {
            0 => 0,
            out_of_swap => self.shared.kernel.pool().share(out_of_swap),
        };
        let freed = (before.held + out_of_zram).saturating_sub(after.held);
        if order.action != Action::Park || ended.reason != Reason::Done {
            self.poll().await?;
        }
        let now = self.shared.now();
        let used = self.process.cpu()?;
        self.shared.with_guest(self.name, |guest| match ended.reason {
            Reason::Busy => guest.last_active.mark_active(now),
            _ if is_cpu_exempt => guest.last_active.restart(now, used),
            _ => {}
        });
        Some(Outcome { ended, freed, cpu: cpu + ended.outside_cpu })
    }

    /// Returns once `limit` has passed and the guests are over the budget. A slow order is then
    /// cancelled, because it keeps other orders from the guest.
    async fn until_overdue_in_deficit(&self, limit: Duration) {
        sleep(limit).await;
        while self.shared.state.lock().policy.need().deficit == 0 {
            sleep(TICK).await;
        }
    }

    /// Has the VMM drop lazily freed memory, and waits until the guest's size stops falling.
    async fn drop_lazy(&self) -> Result<Ended, ClientError> {
        self.vmm.drop_lazy().await?;
        let mut before = u64::MAX;
        while let Some(resident) = self.process.resident().filter(|&resident| resident < before) {
            before = resident;
            sleep(DROP_PERIOD).await;
        }
        Ok(Reason::Done.into())
    }
}

/// Whether a status is believable. A VMM's figures go into sums, which must not overflow.
fn is_plausible(status: &Status) -> bool {
    status.memory_bytes <= MAX_GUEST_SIZE
        && status.min_memory_bytes <= status.memory_bytes
        && status.images.iter().all(|image| image.cached_bytes <= MAX_GUEST_SIZE)
        && status.balloon.actual_bytes <= status.memory_bytes
}
