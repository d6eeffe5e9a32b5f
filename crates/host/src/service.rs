//! The host as a whole: which guests there are, and how they share the budget.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ebb_api::{Explanation, HostReport, Name};
use ebb_cgroup::{Cgroup, NotFound};
use ebb_reclaim::{Activity, Claim, Decision, Shares, WAKING_CPU, share};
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
use crate::warnings::BudgetWarnings;
use crate::{Budget, Charges, Discovery, Kernel, Manager, oom, watcher};

/// A guest whose resident size has changed by this much is polled at once.
const NOTABLE_CHANGE: Size = Size::mib(4);
/// A sleeping guest's CPU time is read at one tick in so many.
const CPU_CHECK_TICKS: u32 = 5;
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
    warnings: BudgetWarnings,
    count: u32,
}

struct Task {
    handle: JoinHandle<()>,
    alarm: Arc<Notify>,
}

impl Ticker {
    /// A sleeping guest is seldom polled, so this has it polled if it has started to work, or has gone.
    fn notice_work(&self, state: &mut State) {
        let is_due = self.count.is_multiple_of(CPU_CHECK_TICKS);
        for (name, guest) in &mut state.guests {
            let has_news = guest.vmm.is_withdrawn()
                || is_due
                    && guest.process.cpu().is_none_or(|cpu| {
                        let used = cpu.saturating_sub(std::mem::replace(&mut guest.cpu, cpu));
                        guest.estimate().claim.activity == Activity::Sleeping
                            && used >= (Service::TICK * CPU_CHECK_TICKS).mul_f64(WAKING_CPU)
                    });
            if has_news {
                self.tasks.get(name).inspect(|task| task.alarm.notify_one());
            }
        }
    }
}

impl Service {
    /// How often [`Self::tick`] should be called.
    pub const TICK: Duration = Duration::from_secs(1);

    /// The service for this Linux host, and for the guests that `manager` finds.
    pub fn for_this_host(manager: Arc<Manager>, options: &Options) -> Result<Self, NotFound> {
        Self::new(Box::new(manager), Box::new(Linux::default()), options)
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
        ticker.count += 1;
        ticker.notice_work(state);
        state.swap = self.shared.kernel.swap();
        let charged = self.divide_budget(ticker, state);
        if let Some(parent) = &mut ticker.parent {
            parent.follow(state.guests.values(), state.capacity.memory.total, &self.shared.notices);
        }
        if !self.shared.is_dry_run {
            oom::steer(state, &self.shared.notices);
        }
        state.kills.sample(self.shared.now(), &*self.shared.kernel);
        ticker.warnings.check(self.shared.now(), state, charged);
        gone
    }

    /// Each guest's present [`Process::resident`](crate::Process::resident), and what they all cost.
    fn charges(&self, state: &State) -> (Vec<u64>, Charges) {
        let resident: Vec<_> =
            state.guests.values().map(|guest| guest.process.resident().unwrap_or(0)).collect();
        let usage: Vec<_> = state
            .guests
            .values()
            .zip(&resident)
            .map(|(guest, &resident)| guest.usage(resident))
            .collect();
        let charges = Charges::new(&usage, self.shared.kernel.pool());
        (resident, charges)
    }

    /// Returns what the guests cost without page cache, which the kernel can always drop.
    fn divide_budget(&self, ticker: &mut Ticker, state: &mut State) -> u64 {
        let (mut claims, mut changes) = (Vec::new(), Vec::new());
        let (resident, charges) = self.charges(state);
        (ticker.held, state.droppable_cache) = (0, 0);
        for ((guest, resident), &charge) in
            state.guests.values_mut().zip(resident).zip(&charges.guests)
        {
            // Figures from the guest's last poll are brought up to date by the change in its resident size.
            let claim = guest.estimate().claim;
            let current = |bytes: u64| (bytes + resident).saturating_sub(guest.resident);
            ticker.held += current(guest.measurement.held);
            claims.push(Claim { demand: current(claim.demand), ..claim });
            changes.push(resident.abs_diff(guest.resident));
            guest.charge = charge;
            state.droppable_cache += guest.droppable_cache();
        }
        // A guest with no cgroup of its own may have been started anywhere, and must not hide the others' limit.
        let own = state.guests.values().filter(|guest| guest.measurement.has_own_cgroup);
        let common = common_parent(own.filter_map(|guest| guest.process.cgroup()));
        if let Some(mut memory) = self.shared.kernel.memory(common.as_ref()) {
            // What such a guest holds outside that limit comes on top of it.
            let is_outside = |guest: &&Guest| {
                let both = guest.process.cgroup().zip(common.as_ref());
                both.is_some_and(|(cgroup, common)| !cgroup.path().starts_with(common.path()))
            };
            let outside: u64 =
                state.guests.values().filter(is_outside).map(|guest| guest.measurement.held).sum();
            memory.limit = memory.limit.map(|limit| limit + outside);
            state.capacity =
                Capacity::new(self.budget, memory, ticker.held, state.droppable_cache, &charges);
        }
        let shares = share(state.capacity.for_held, state.capacity.memory.limit, &claims);
        let before = std::mem::replace(&mut state.shares, shares);

        for (((name, guest), claim), change) in state.guests.iter().zip(&claims).zip(changes) {
            let is_over = |shares: Shares| {
                shares.ceiling(claim).is_some_and(|ceiling| claim.demand > ceiling)
            };
            // Lazily freed memory must then be dropped, and fetching from swap limited.
            let is_newly_tight = shares.is_tight
                && !before.is_tight
                && claim.lazy.max(guest.measurement.usage.swapped) >= NOTABLE_CHANGE.0;
            let has_news = change.max(state.excess_cache(guest)) >= NOTABLE_CHANGE.0;
            if has_news || is_newly_tight || is_over(shares) && !is_over(before) {
                ticker.tasks.get(name).inspect(|task| task.alarm.notify_one());
            }
        }
        charges.total.saturating_sub(charges.cache)
    }

    /// Gives every lease up, and stops watching.
    pub async fn stop(&self) {
        self.shared.is_stopping.send_replace(true);
        let Ticker { tasks, .. } = std::mem::take(&mut *self.ticker.lock());
        for guest in
            self.shared.state.lock().guests.values().filter(|guest| guest.oom_score.is_some())
        {
            // If this fails, so did the change that it undoes.
            guest.set_oom_score(None);
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        for task in tasks.into_values() {
            let _ = tokio::time::timeout_at(deadline, task.handle).await;
        }
    }

    /// What has been decided about a guest and why, or `None` if the service does not know it.
    pub fn explain(&self, name: &Name) -> Option<Explanation> {
        self.shared
            .with_guest(name, |guest| guest.explain(self.shared.now(), self.shared.is_dry_run))
    }

    /// The host and its guests, as of each guest's last poll. This waits for no guest.
    pub fn report(&self) -> HostReport {
        let (resident, now) = (self.ticker.lock().held, self.shared.now());
        let state = self.shared.state.lock();
        let (capacity, guests) = (state.capacity, state.guests.iter());
        let (_, charges) = self.charges(&state);
        HostReport {
            budget: capacity.limited(capacity.budget),
            resident,
            charged: charges.total,
            oom_killed: state.kills.guests,
            minimums: state.minimums(),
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
                .zip(charges.guests)
                .map(|((name, guest), charge)| {
                    guest.report(now, name, state.shares.ceiling(&guest.estimate().claim), charge)
                })
                .collect(),
        }
    }
}
