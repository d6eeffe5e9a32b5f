//! The one loop for the host: find the guests, measure them, run the policy, and hand its orders to their tasks.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ebb_api::{Explanation, HostReport, Name};
use ebb_cgroup::{Cgroup, NotFound};
use ebb_reclaim::{Action, Decision, HostState, Policy, SETTLE_TIME, Settings};
use parking_lot::Mutex;
use strum::VariantArray;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::budget::{Capacity, common_parent};
use crate::guest::{Guest, Interest, RARE_POLL_PERIOD};
use crate::linux::Linux;
use crate::notices::Notices;
use crate::parent::Parent;
use crate::report::host_need;
use crate::shared::{Shared, State};
use crate::warnings::BudgetWarnings;
use crate::{Budget, Charges, Discovery, Kernel, Manager, watcher};

/// The time between two steps while the guests keep going over the budget.
const FAST_TICK: Duration = Duration::from_millis(100);
/// The end of an order does not bring two steps closer together than this.
const MIN_TICK: Duration = Duration::from_millis(20);
/// How long the guests' tasks get to give up their leases. A lease that is left expires by itself.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// The service's settings.
#[derive(Clone, Debug)]
pub struct Options {
    /// What the guests may hold together.
    pub budget: Budget,
    /// A guest that has been idle for this long gives up all that it can, even if the host has room.
    pub reclaim_idle: Option<Duration>,
    /// Decide and report, but change nothing.
    pub is_dry_run: bool,
    /// A cgroup above the guests, whose `memory.low` is to follow theirs.
    pub parent_cgroup: Option<PathBuf>,
}

/// One host's service. It keeps nothing that it could not find out again.
pub struct Service {
    discovery: Box<dyn Discovery>,
    options: Options,
    shared: Arc<Shared>,
    ticker: Mutex<Ticker>,
}

/// What only [`Service::tick`] changes.
#[derive(Default)]
struct Ticker {
    tasks: BTreeMap<Name, JoinHandle<()>>,
    parent: Option<Parent>,
    warnings: BudgetWarnings,
    /// When the guests and the swap are next looked for.
    next_survey: Duration,
    fast_until: Duration,
    /// The earliest and the latest time for the next step.
    next: [Duration; 2],
}

impl Service {
    /// The longest time between two steps.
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
        let Options { reclaim_idle, is_dry_run, .. } = *options;
        let parent = options.parent_cgroup.as_deref().map(Cgroup::find).transpose()?;
        let parent = parent.filter(|_| !is_dry_run).map(Parent::new);
        let notices = Notices::default();
        kernel.gaps().into_iter().for_each(|gap| notices.warn_once(gap, None));
        let policy = Policy::new(Settings { reclaim_idle, is_dry_run });
        let shared = Arc::new(Shared {
            kernel,
            is_dry_run,
            notices,
            started: Instant::now(),
            is_stopping: watch::Sender::new(false),
            has_news: Notify::new(),
            state: Mutex::new(State { policy, ..State::default() }),
        });
        let ticker = Mutex::new(Ticker { parent, ..Ticker::default() });
        Ok(Self { discovery, options: options.clone(), shared, ticker })
    }

    /// Has `listener` called with each decision. It must not call back into the service.
    pub fn on_decision(&self, listener: impl Fn(&Name, Decision) + Send + Sync + 'static) {
        self.shared.state.lock().listener = Some(Box::new(listener));
    }

    /// Waits until [`Self::tick`] should be called again.
    pub async fn until_next_tick(&self) {
        let [earliest, due] = self.ticker.lock().next.map(|time| self.shared.started + time);
        if timeout_at(due, self.shared.has_news.notified()).await.is_ok() {
            sleep_until(earliest).await;
        }
    }

    /// Takes one step, and returns the guests that have gone. This reads only figures that the kernel gives without
    /// waiting.
    pub fn tick(&self) -> Vec<Name> {
        let ticker = &mut *self.ticker.lock();
        let state = &mut *self.shared.state.lock();
        let now = self.shared.now();
        let kernel = &*self.shared.kernel;
        let gone = ticker.tasks.extract_if(.., |_, task| task.is_finished());
        let gone = gone.map(|(name, _)| name).collect();
        if now >= ticker.next_survey {
            ticker.next_survey = now + Self::TICK;
            for name in self.discovery.guests() {
                ticker.tasks.entry(name).or_insert_with_key(|name| {
                    let vmm = self.discovery.connect(name);
                    tokio::spawn(watcher::watch(Arc::clone(&self.shared), name.clone(), vmm))
                });
            }
            state.kills.sample(now, kernel);
        }
        state.swap = kernel.swap();
        let charges = state.measure(now, kernel);
        self.update_capacity(state, &charges);
        if self.run_policy(now, state, &charges) && state.policy.need().deficit > 0 {
            ticker.fast_until = now + SETTLE_TIME;
        }
        let period = if now < ticker.fast_until { FAST_TICK } else { Self::TICK };
        ticker.next = [now + MIN_TICK, now + period];
        if let Some(parent) = &mut ticker.parent {
            parent.follow(state.guests.values(), state.capacity.memory.total, &self.shared.notices);
        }
        ticker.warnings.check(now, state, charges.total.saturating_sub(charges.cache));
        gone
    }

    fn update_capacity(&self, state: &mut State, charges: &Charges) {
        // A guest with no cgroup of its own may have been started anywhere, and must not hide the others' limit.
        let own = state.guests.values().filter(|guest| guest.measurement.has_own_cgroup);
        let common = common_parent(own.filter_map(|guest| guest.process.cgroup()));
        let Some(mut memory) = self.shared.kernel.memory(common.as_ref()) else { return };
        // What such a guest holds outside that limit comes on top of it.
        let is_outside = |guest: &&Guest| {
            let both = guest.process.cgroup().zip(common.as_ref());
            both.is_some_and(|(cgroup, common)| !cgroup.path().starts_with(common.path()))
        };
        let outside =
            || state.guests.values().filter(is_outside).map(|guest| guest.measurement.held);
        memory.limit = memory.limit.map(|limit| limit + outside().sum::<u64>());
        state.capacity = Capacity::new(self.options.budget, memory, charges);
    }

    /// Returns whether it has given any order.
    fn run_policy(&self, now: Duration, state: &mut State, charges: &Charges) -> bool {
        let State { guests, policy, swap, capacity, listener, read_at, .. } = state;
        let (cpus, idle_cpus) = self.shared.kernel.cpus();
        let host = HostState {
            budget: capacity.budget,
            limit: capacity.memory.limit,
            charged: charges.total,
            cache: charges.cache,
            pool: charges.pool,
            swap: *swap,
            cpus,
            idle_cpus,
        };
        let mut accounts = Vec::with_capacity(guests.len());
        for guest in guests.values_mut() {
            let seen = guest.observation(now);
            policy.observe(now, &mut guest.account, seen);
            accounts.push(&mut guest.account);
        }
        let tasks = policy.step(now, &host, &mut accounts);

        let need = policy.need();
        let is_dry_run = self.options.is_dry_run;
        let interest = if need.deficit > 0 {
            Interest::Deficit
        } else if need.bytes > 0 || self.options.reclaim_idle.is_some() {
            Interest::Offers
        } else if !need.is_far_off() || read_at.is_some_and(|then| now < then + RARE_POLL_PERIOD) {
            Interest::Figures
        } else {
            Interest::None
        };
        for (index, (name, guest)) in guests.iter_mut().enumerate() {
            guest.poll_if_due(now, interest);
            for decision in guest.account.decisions.drain(..) {
                guest.ledger.record(now, name, decision, is_dry_run);
                listener.iter().for_each(|listener| listener(name, decision));
            }
            if !is_dry_run {
                guest.send_leases(now);
                // A guest's task takes orders for as long as the guest is in the service.
                tasks
                    .iter()
                    .filter(|task| task.guest == index)
                    .for_each(|&task| _ = guest.mailbox.orders.send(task));
            }
        }
        !tasks.is_empty() && !is_dry_run
    }

    /// Gives every lease up, and stops watching.
    pub async fn stop(&self) {
        self.shared.is_stopping.send_replace(true);
        let Ticker { tasks, .. } = std::mem::take(&mut *self.ticker.lock());
        let deadline = Instant::now() + STOP_TIMEOUT;
        for task in tasks.into_values() {
            let _ = timeout_at(deadline, task).await;
        }
    }

    /// What has been decided about a guest and why, or `None` if the service does not know it.
    pub fn explain(&self, name: &Name) -> Option<Explanation> {
        let mut state = self.shared.state.lock();
        state.read_at = Some(self.shared.now());
        Some(state.guests.get(name)?.explain(
            self.shared.now(),
            &state.policy,
            self.options.is_dry_run,
        ))
    }

    /// What the guests may cost, as of the last step.
    pub fn budget(&self) -> u64 {
        let capacity = self.shared.state.lock().capacity;
        capacity.limited(capacity.budget)
    }

    /// The host and its guests, as of each guest's last poll. This waits for no guest.
    pub fn report(&self) -> HostReport {
        let now = self.shared.now();
        let state = &mut *self.shared.state.lock();
        state.read_at = Some(now);
        let charges = state.measure(now, &*self.shared.kernel);
        let capacity = state.capacity;
        let cost = |&action: &Action| Some((action.into(), state.policy.measured_cost(action)?));
        let guests = || state.guests.values();
        HostReport {
            budget: capacity.limited(capacity.budget),
            resident: guests().map(|guest| guest.measurement.held).sum(),
            charged: charges.total,
            need: host_need(state.policy.need()),
            costs: Action::VARIANTS.iter().filter_map(cost).collect(),
            oom_killed: state.kills.guests,
            minimums: state.minimums(),
            configured: guests()
                .filter_map(Guest::last_status)
                .map(|status| status.memory_bytes)
                .sum(),
            memory: capacity.limited(capacity.memory.total),
            swap: state.swap.total,
            swap_free: state.swap.free,
            is_dry_run: self.options.is_dry_run,
            guests: state
                .guests
                .iter()
                .map(|(name, guest)| guest.report(now, name, state.swap))
                .collect(),
        }
    }
}
