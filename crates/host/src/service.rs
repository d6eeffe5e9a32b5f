//! The service's loop: find the guests, measure them, run the policy, and hand its orders and
//! leases to the guests' tasks.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use ebb_api::{Explanation, HostReport, Name};
use ebb_cgroup::{Cgroup, NotFound};
use ebb_reclaim::{Decision, HostState, Policy, SETTLE_TIME, Settings, Task};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::budget::{Capacity, common_parent};
use crate::gaps::GapWarnings;
use crate::guest::{Guest, Interest, RARE_POLL_PERIOD};
use crate::linux::Linux;
use crate::parent::Parent;
use crate::shared::{Shared, State};
use crate::timing::{self, FAST_TICK, MIN_TICK};
use crate::warnings::BudgetWarnings;
use crate::{Budget, Charges, Discovery, Kernel, Manager, guest_task, report};

/// How long the guests' tasks get to give up their leases when the service stops. Any lease that is
/// left expires by itself.
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// The service's settings.
#[derive(Clone, Debug)]
pub struct Options {
    /// What the guests may hold together.
    pub budget: Budget,
    /// A guest that has been idle for this long gives up all that it can, even if the host has
    /// room.
    pub reclaim_idle: Option<Duration>,
    /// Decide and report, but change nothing.
    pub is_dry_run: bool,
    /// A cgroup above the guests, whose `memory.low` is to follow theirs.
    pub parent_cgroup: Option<PathBuf>,
    /// On a Kubernetes node, the available memory below which the kubelet evicts pods.
    pub eviction_threshold: Option<Budget>,
}

/// One host's service. It stores nothing: after a restart it finds and measures the guests again.
pub struct Service {
    discovery: Box<dyn Discovery>,
    options: Options,
    shared: Arc<Shared>,
    loop_state: Mutex<LoopState>,
}

/// The state that only [`Service::tick`] changes.
#[derive(Default)]
struct LoopState {
    /// Each guest's task.
    tasks: BTreeMap<Name, JoinHandle<()>>,
    parent: Option<Parent>,
    warnings: BudgetWarnings,
    /// When the service next looks for new guests.
    next_discovery: Duration,
    /// Until this time, steps are only [`FAST_TICK`] apart.
    fast_until: Duration,
    /// The earliest time for the next step, if an order ends.
    earliest_step: Duration,
    /// The time of the next step otherwise.
    latest_step: Duration,
}

impl Service {
    /// The longest time between two steps.
    pub const TICK: Duration = timing::TICK;

    /// The service for this Linux host, and for the guests that `manager` finds.
    pub fn for_this_host(manager: Arc<Manager>, options: &Options) -> Result<Self, NotFound> {
        Self::new(Box::new(manager), Box::new(Linux::new(options.eviction_threshold)), options)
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
        let gap_warnings = GapWarnings::default();
        kernel.gaps().into_iter().for_each(|gap| gap_warnings.warn_once(gap, None));
        let policy = Policy::new(Settings { reclaim_idle, is_dry_run });
        let shared = Arc::new(Shared {
            kernel,
            is_dry_run,
            gap_warnings,
            started: Instant::now(),
            is_stopping: watch::Sender::new(false),
            order_ended: Notify::new(),
            state: Mutex::new(State { policy, ..State::default() }),
        });
        let loop_state = Mutex::new(LoopState { parent, ..LoopState::default() });
        Ok(Self { discovery, options: options.clone(), shared, loop_state })
    }

    /// Registers a function to call with each decision. It runs with the state locked, so it must
    /// not call back into the service.
    pub fn on_decision(&self, listener: impl Fn(&Name, Decision) + Send + Sync + 'static) {
        self.shared.state.lock().listener = Some(Box::new(listener));
    }

    /// Waits until [`Self::tick`] should be called again.
    pub async fn until_next_tick(&self) {
        let started = self.shared.started;
        let (earliest, due) = {
            let loop_state = self.loop_state.lock();
            (started + loop_state.earliest_step, started + loop_state.latest_step)
        };
        if timeout_at(due, self.shared.order_ended.notified()).await.is_ok() {
            sleep_until(earliest).await;
        }
    }

    /// Takes one step of the loop, and returns the names of the guests that have gone since the
    /// last. This never waits for a guest or its VMM.
    pub fn tick(&self) -> Vec<Name> {
        let loop_state = &mut *self.loop_state.lock();
        let state = &mut *self.shared.state.lock();
        let now = self.shared.now();
        let kernel = &*self.shared.kernel;
        let gone = loop_state.tasks.extract_if(.., |_, task| task.is_finished());
        let gone = gone.map(|(name, _)| name).collect();
        if now >= loop_state.next_discovery {
            loop_state.next_discovery = now + Self::TICK;
            for name in self.discovery.guests() {
                loop_state.tasks.entry(name).or_insert_with_key(|name| {
                    let vmm = self.discovery.connect(name);
                    tokio::spawn(guest_task::run(Arc::clone(&self.shared), name.clone(), vmm))
                });
            }
            state.oom_kills.sample(now, kernel);
        }

        state.swap = kernel.swap();
        let mut charges = state.measure(now, kernel);
        charges.total = charges.total.saturating_sub(state.outside_budget());
        self.update_capacity(state, &charges);
        let orders = self.run_policy(now, state, &charges);
        self.dispatch(now, state, &orders);

        let has_sent_orders = !orders.is_empty() && !self.options.is_dry_run;
        if has_sent_orders && state.policy.need().deficit > 0 {
            loop_state.fast_until = now + SETTLE_TIME;
        }
        let period = if now < loop_state.fast_until { FAST_TICK } else { Self::TICK };
        loop_state.earliest_step = now + MIN_TICK;
        loop_state.latest_step = now + period;
        if let Some(parent) = &mut loop_state.parent {
            parent.follow(
                state.guests.values(),
                state.capacity.memory.total,
                &self.shared.gap_warnings,
            );
        }
        loop_state.warnings.check(now, state, charges.total.saturating_sub(charges.cache));
        gone
    }

    /// Works out the budget in force from the host's memory and the guests' common cgroup limit.
    fn update_capacity(&self, state: &mut State, charges: &Charges) {
        // A guest with no cgroup of its own may have been started anywhere. Counting it would move
        // the common parent up, above the limit that the other guests are under. So would a user's
        // guest among the operator's.
        let parent_of = |are_trusted| {
            let guests =
                state.guests.values().filter(|guest| guest.vmm.is_trusted() == are_trusted);
            let own = guests.filter(|guest| guest.measurement.has_own_cgroup);
            common_parent(own.filter_map(|guest| guest.process.cgroup()))
        };
        let common = parent_of(true).or_else(|| parent_of(false));
        let Some(mut memory) = self.shared.kernel.memory(common.as_ref()) else { return };
        // What guests outside the common parent hold does not count towards its limit, so it is
        // added.
        let is_outside = |guest: &&Guest| {
            let both = guest.process.cgroup().zip(common.as_ref());
            both.is_some_and(|(cgroup, common)| !cgroup.path().starts_with(common.path()))
        };
        let outside =
            || state.guests.values().filter(is_outside).map(|guest| guest.measurement.held);
        memory.limit = memory.limit.map(|limit| limit + outside().sum::<u64>());
        state.capacity = Capacity::new(self.options.budget, memory, charges);
    }

    /// Tells the policy what has been measured, and returns its orders. The policy leaves each
    /// guest's leases and decisions in the guest's account.
    fn run_policy(&self, now: Duration, state: &mut State, charges: &Charges) -> Vec<Task> {
        let State { guests, policy, swap, capacity, .. } = state;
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
        policy.step(now, &host, &mut accounts)
    }

    /// Logs the policy's decisions, and hands each guest's task its poll, leases and orders.
    fn dispatch(&self, now: Duration, state: &mut State, orders: &[Task]) {
        let interest = self.interest(now, state);
        let is_dry_run = self.options.is_dry_run;
        for (index, (name, guest)) in state.guests.iter_mut().enumerate() {
            guest.poll_if_due(now, interest);
            for decision in guest.account.decisions.drain(..) {
                guest.decision_log.record(now, name, decision, is_dry_run);
                if let Some(listener) = &state.listener {
                    listener(name, decision);
                }
            }
            if is_dry_run {
                continue;
            }
            guest.request_leases(now);
            for &order in orders.iter().filter(|order| order.guest == index) {
                // A guest's task receives orders for as long as the guest is in the service.
                let _ = guest.mailbox.orders.send(order);
            }
        }
    }

    /// What the guests' polls are needed for at present.
    fn interest(&self, now: Duration, state: &State) -> Interest {
        let need = state.policy.need();
        let has_reader = state.read_at.is_some_and(|then| now < then + RARE_POLL_PERIOD);
        if need.deficit > 0 {
            Interest::Deficit
        } else if need.bytes > 0 || self.options.reclaim_idle.is_some() {
            Interest::Offers
        } else if !need.is_far_off() || has_reader {
            Interest::Figures
        } else {
            Interest::None
        }
    }

    /// Gives every lease up, and ends the guests' tasks.
    pub async fn stop(&self) {
        self.shared.is_stopping.send_replace(true);
        let LoopState { tasks, .. } = std::mem::take(&mut *self.loop_state.lock());
        let deadline = Instant::now() + STOP_TIMEOUT;
        for task in tasks.into_values() {
            let _ = timeout_at(deadline, task).await;
        }
    }

    /// What has been decided about a guest and why, or `None` if the service does not know it.
    pub fn explain(&self, name: &Name) -> Option<Explanation> {
        let mut state = self.shared.state.lock();
        state.read_at = Some(self.shared.now());
        let guest = state.guests.get(name)?;
        Some(report::explain(self.shared.now(), guest, &state.policy, self.options.is_dry_run))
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
        report::host(now, state, &charges, self.options.is_dry_run)
    }
}
