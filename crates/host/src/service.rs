//! The host as a whole: which guests there are, and how they share the budget.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ebb_api::{HostReport, Name, RuntimeDir};
use ebb_cgroup::{Cgroup, NotFound};
use ebb_reclaim::{Claim, Decision, Shares, share};
use ebb_units::Size;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::budget::{Capacity, common_parent};
use crate::guest::Guest;
use crate::linux::Linux;
use crate::notices::Notices;
use crate::parent::Parent;
use crate::shared::{Shared, State};
use crate::{Budget, Discovery, Kernel, watcher};

/// A guest whose resident size has changed by this much is polled at once.
const NOTABLE_CHANGE: Size = Size::mib(4);
/// How long the guests' tasks get to give up their leases. A lease that is left expires by itself.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// The service's settings.
#[derive(Clone, Debug)]
pub struct Options {
    /// What the guests may hold together.
    pub budget: Budget,
    /// Decide and report, but change nothing.
    pub is_dry_run: bool,
    /// A cgroup above the guests, whose `memory.low` is to follow theirs.
    pub parent_cgroup: Option<PathBuf>,
}

/// One host's service. It keeps nothing that it could not find out again.
pub struct Service {
    discovery: Box<dyn Discovery>,
    budget: Budget,
    shared: Arc<Shared>,
    ticker: Mutex<Ticker>,
}

/// What only [`Service::tick`] changes.
#[derive(Default)]
struct Ticker {
    tasks: BTreeMap<Name, Task>,
    parent: Option<Parent>,
    /// What the guests held at the last tick.
    held: u64,
    has_warned_of_minimums: bool,
}

struct Task {
    handle: JoinHandle<()>,
    alarm: Arc<Notify>,
}

impl Service {
    /// How often [`Self::tick`] should be called.
    pub const TICK: Duration = Duration::from_secs(1);

    /// The service for this Linux host, and for the ebb guests in `runtime`.
    pub fn for_this_host(runtime: RuntimeDir, options: &Options) -> Result<Self, NotFound> {
        Self::new(Box::new(runtime), Box::new(Linux::default()), options)
    }

    /// A service for the guests that `discovery` finds. It warns of what the host lacks.
    pub fn new(
        discovery: Box<dyn Discovery>,
        kernel: Box<dyn Kernel>,
        options: &Options,
    ) -> Result<Self, NotFound> {
        let parent = options.parent_cgroup.as_deref().map(Cgroup::find).transpose()?;
        let parent = parent.filter(|_| !options.is_dry_run).map(Parent::new);
        let notices = Notices::default();
        kernel.gaps().into_iter().for_each(|gap| notices.warn_once(gap, None));
        let shared = Arc::new(Shared {
            has_mglru: kernel.has_mglru(),
            kernel,
            is_dry_run: options.is_dry_run,
            notices,
            started: Instant::now(),
            is_stopping: watch::Sender::new(false),
            state: Mutex::default(),
        });
        Ok(Self {
            discovery,
            budget: options.budget,
            shared,
            ticker: Mutex::new(Ticker { parent, ..Ticker::default() }),
        })
    }

    /// Has `listener` called with each decision. It must not call back into the service.
    pub fn on_decision(&self, listener: impl Fn(&Name, Decision) + Send + Sync + 'static) {
        self.shared.state.lock().listener = Some(Box::new(listener));
    }

    /// Starts a task for each new guest, and divides the budget. Returns the guests that have gone. This reads
    /// only figures that the kernel gives without waiting.
    pub fn tick(&self) -> Vec<Name> {
        let (ticker, state) = (&mut *self.ticker.lock(), &mut *self.shared.state.lock());
        let gone = ticker.tasks.extract_if(.., |_, task| task.handle.is_finished());
        let gone = gone.map(|(name, _)| name).collect();
        for name in self.discovery.guests() {
            ticker.tasks.entry(name).or_insert_with_key(|name| {
                let (vmm, alarm) = (self.discovery.connect(name), Arc::new(Notify::new()));
                let watching =
                    watcher::watch(Arc::clone(&self.shared), name.clone(), vmm, Arc::clone(&alarm));
                Task { handle: tokio::spawn(watching), alarm }
            });
        }
        state.swap = self.shared.kernel.swap();
        self.divide_budget(ticker, state);
        if let Some(parent) = &mut ticker.parent {
            parent.follow(state.guests.values(), state.capacity.memory.total, &self.shared.notices);
        }

        let (allowed, minimums) = (state.capacity.limited(state.capacity.allowed), minimums(state));
        if !std::mem::replace(&mut ticker.has_warned_of_minimums, minimums > allowed)
            && minimums > allowed
        {
            tracing::warn!(
                "the budget of {} is below the guests' minimums of {}, and they keep those; raise --budget, or lower their --min-memory",
                Size(allowed),
                Size(minimums),
            );
        }
        gone
    }

    fn divide_budget(&self, ticker: &mut Ticker, state: &mut State) {
        let (mut claims, mut changes) = (Vec::new(), Vec::new());
        ticker.held = 0;
        for guest in state.guests.values() {
            // Figures from the guest's last poll are brought up to date by the change in its resident size.
            let (resident, claim) = (guest.process.resident().unwrap_or(0), guest.estimate().claim);
            let current = |bytes: u64| (bytes + resident).saturating_sub(guest.resident);
            ticker.held += current(guest.measurement.held);
            claims.push(Claim { demand: current(claim.demand), ..claim });
            changes.push(resident.abs_diff(guest.resident));
        }
        let common = common_parent(state.guests.values().map(|guest| guest.process.cgroup()));
        if let Some(memory) = self.shared.kernel.memory(common.as_ref()) {
            state.capacity = Capacity::new(self.budget, memory, ticker.held);
        }
        let shares = share(state.capacity.budget, state.capacity.memory.limit, &claims);
        let before = std::mem::replace(&mut state.shares, shares);

        for ((name, claim), change) in state.guests.keys().zip(&claims).zip(changes) {
            let is_over = |shares: Shares| {
                shares.ceiling(claim).is_some_and(|ceiling| claim.demand > ceiling)
            };
            let must_drop_lazy =
                claim.lazy >= NOTABLE_CHANGE.0 && shares.is_tight && !before.is_tight;
            if change >= NOTABLE_CHANGE.0 || must_drop_lazy || is_over(shares) && !is_over(before) {
                ticker.tasks.get(name).inspect(|task| task.alarm.notify_one());
            }
        }
    }

    /// Gives every lease up, and stops watching.
    pub async fn stop(&self) {
        self.shared.is_stopping.send_replace(true);
        let Ticker { tasks, .. } = std::mem::take(&mut *self.ticker.lock());
        let deadline = Instant::now() + STOP_TIMEOUT;
        for task in tasks.into_values() {
            let _ = tokio::time::timeout_at(deadline, task.handle).await;
        }
    }

    /// The host and its guests, as of each guest's last poll. This waits for no guest.
    pub fn report(&self) -> HostReport {
        let (resident, now) = (self.ticker.lock().held, self.shared.now());
        let state = self.shared.state.lock();
        let (capacity, guests) = (state.capacity, state.guests.iter());
        HostReport {
            budget: capacity.limited(capacity.budget),
            resident,
            minimums: minimums(&state),
            configured: state
                .guests
                .values()
                .filter_map(Guest::last_status)
                .map(|status| status.memory_bytes)
                .sum(),
            memory: capacity.limited(capacity.memory.total),
            swap: state.swap.total,
            swap_free: state.swap.free,
            is_dry_run: self.shared.is_dry_run,
            guests: guests
                .map(|(name, guest)| {
                    guest.report(now, name, state.shares.ceiling(&guest.estimate().claim))
                })
                .collect(),
        }
    }
}

fn minimums(state: &State) -> u64 {
    state.guests.values().filter_map(Guest::last_status).map(|status| status.min_memory_bytes).sum()
}
