//! One guest's task: it polls the VMM, carries out orders and renews leases, each when the service's loop says so.

use std::sync::Arc;
use std::time::Duration;

use ebb_api::firecracker::State;
use ebb_api::{ClientError, Ended, Name, Status};
use ebb_reclaim::{Action, Outcome, Reason, Task};
use ebb_units::Size;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::guest::{Guest, Mailbox};
use crate::shared::{self, Shared};
use crate::{Freed, Gap, Process, Service, Vmm, leases};

/// How soon a guest whose process could not be found is tried again.
const ATTACH_RETRY: Duration = Duration::from_secs(10);
/// A VMM that is slower is judged by the kernel's figures alone.
const STATUS_TIMEOUT: Duration = Duration::from_secs(5);
/// A VMM has dropped all of its lazily freed memory once its size has not fallen in this time.
const DROP_PERIOD: Duration = Duration::from_millis(250);
/// Larger than any guest can be.
const MAX_GUEST_SIZE: u64 = 1 << 42;

struct Watcher<'a> {
    shared: &'a Shared,
    name: &'a Name,
    vmm: &'a dyn Vmm,
    process: Arc<dyn Process>,
}

/// Manages a guest until it has gone or the service stops.
pub(crate) async fn watch(shared: Arc<Shared>, name: Name, vmm: Arc<dyn Vmm>) {
    let mut is_stopping = shared.is_stopping.subscribe();
    let found = tokio::select! {
        found = find(&shared, &name, &*vmm) => found,
        _ = is_stopping.changed() => None,
    };
    let Some((pid, process)) = found else { return };
    let poll_due = Arc::new(Notify::new());
    let (orders, mut inbox) = mpsc::unbounded_channel();
    let (leases, wanted) = watch::channel(Default::default());
    let mailbox = Mailbox { poll: Arc::clone(&poll_due), orders, leases };
    let guest = Guest::new(shared.now(), pid, Arc::clone(&process), Arc::clone(&vmm), mailbox);
    shared.state.lock().guests.insert(name.clone(), guest);

    let watcher = Watcher { shared: &shared, name: &name, vmm: &*vmm, process };
    let polls = async {
        while watcher.poll().await.is_some() {
            poll_due.notified().await;
        }
    };
    let orders = async {
        while let Some(task) = inbox.recv().await {
            watcher.carry_out(task).await;
        }
    };
    // Taking the guest out of the service drops its mailbox, which ends its leases.
    let work = async {
        tokio::select! {
            () = polls => watcher.detach(),
            () = orders => {}
            _ = is_stopping.changed() => drop(shared.state.lock().guests.remove(&name)),
        }
    };
    tokio::join!(work, leases::renew(&shared, &name, &*vmm, wanted));
}

/// Finds the VMM's process. Returns `None` if the guest has gone.
async fn find(shared: &Shared, name: &Name, vmm: &dyn Vmm) -> Option<(u32, Arc<dyn Process>)> {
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
                    return Some((pid, process));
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

    /// Also returns the CPU time that the VMM has used meanwhile.
    async fn timed<T>(&self, work: impl Future<Output = T>) -> (T, Duration) {
        let cpu = || self.process.cpu().unwrap_or_default();
        let before = cpu();
        (work.await, cpu().saturating_sub(before))
    }

    /// Returns `None` if the guest has gone.
    async fn poll(&self) -> Option<()> {
        if self.vmm.is_withdrawn() {
            return None;
        }
        let (reply, cpu) = self.timed(timeout(STATUS_TIMEOUT, self.vmm.status())).await;
        let is_silent = reply.is_err();
        let status = reply.ok().and_then(Result::ok).filter(is_plausible);
        let now = self.shared.now();
        let state = &mut *self.shared.state.lock();
        let guest = state.guests.get_mut(self.name)?;
        if status.as_ref().zip(guest.last_status()).is_some_and(|(new, old)| new.pid != old.pid) {
            // Another guest has taken the name.
            return None;
        }
        guest.measure(now, state.swap.latency)?;
        let was_silent = std::mem::replace(&mut guest.is_silent, is_silent);
        if is_silent && !was_silent {
            tracing::warn!(
                "{}: its VMM does not answer, so only the kernel's figures are used",
                self.name
            );
        }
        self.warn_of_gaps(&guest.measurement.gaps, status.as_ref());
        guest.last_active.take_poll(now, status.as_ref(), cpu);
        if !guest.is_watched {
            guest.last_active.excuse(cpu);
        }
        guest.is_up = status.is_some();
        guest.polled_at = Some(now);
        guest.polled_size = guest.size();
        guest.status = status.map(|status| (status, now)).or(guest.status.take());
        Some(())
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
                (status.balloon.can_trim() == Some(false)).then_some(Gap::Balloon),
                cannot_drop.then_some(Gap::LazyDrop),
            ]
        });
        of_process
            .chain(of_vmm.flatten())
            .for_each(|gap| self.shared.notices.warn_once(gap, Some(self.name)));
    }

    /// Carries out an order, and tells the policy what the kernel's figures show it to have gained and cost.
    async fn carry_out(&self, task: Task) -> Option<()> {
        let action = task.order.action;
        let bytes = task.order.bytes;
        let outcome = match action {
            Action::Offload => self.outcome_of(self.process.offload(bytes).await),
            Action::DropCache => {
                let freed = self.process.drop_cache(bytes).await;
                // Only its VMM says how much of its images is still cached.
                self.poll().await?;
                self.outcome_of(freed)
            }
            _ => self.in_vmm(task).await?,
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
        // The change in its size is known, so that calls for no poll.
        guest.polled_size = guest.polled_size.min(guest.size());
        guest.is_watched = false;
        let seen = guest.observation(now);
        policy.observe(now, &mut guest.account, seen);
        policy.finish(now, &mut guest.account, outcome);
        guest.ledger.add_outcome(action, outcome);
        self.shared.has_news.notify_one();
        Some(())
    }

    fn outcome_of(&self, freed: std::io::Result<Freed>) -> Outcome {
        let freed =
            freed.inspect_err(|error| tracing::debug!("{}: cannot reclaim: {error}", self.name));
        let Freed { bytes, cpu } = freed.unwrap_or_default();
        Outcome { ended: Reason::Done.into(), freed: bytes, cpu }
    }

    async fn in_vmm(&self, Task { order, timeout: limit, .. }: Task) -> Option<Outcome> {
        let before = self.process.measure()?;
        let is_watched = order.idle_ms.is_some() && order.action != Action::DropLazy;
        self.shared.with_guest(self.name, |guest| guest.is_watched = is_watched);
        let work = async {
            match order.action {
                Action::DropLazy => self.drop_lazy().await,
                _ => self.vmm.carry_out(order).await,
            }
        };
        let work_in_time = async {
            tokio::select! {
                ended = work => ended,
                () = self.until_in_the_way(limit) => Ok(Reason::NoProgress.into()),
            }
        };
        let (ended, cpu) = self.timed(work_in_time).await;
        let ended = ended.unwrap_or_else(|error| {
            tracing::debug!("{error}");
            Reason::Unresponsive.into()
        });
        let after = self.process.measure()?;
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
            Reason::Busy => guest.last_active.note(now),
            _ if is_watched => guest.last_active.restart(now, used),
            _ => {}
        });
        Some(Outcome { ended, freed, cpu: cpu + ended.outside_cpu })
    }

    async fn until_in_the_way(&self, limit: Duration) {
        sleep(limit).await;
        while self.shared.state.lock().policy.need().deficit == 0 {
            sleep(Service::TICK).await;
        }
    }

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

/// A VMM's figures go into sums, which must not overflow.
fn is_plausible(status: &Status) -> bool {
    status.memory_bytes <= MAX_GUEST_SIZE
        && status.min_memory_bytes <= status.memory_bytes
        && status.images.iter().all(|image| image.cached_bytes <= MAX_GUEST_SIZE)
        && status.balloon.actual_bytes <= status.memory_bytes
}
