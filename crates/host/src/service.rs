//! The host as a whole: which guests there are, and how they share the budget.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_api::{Name, Overview, RuntimeDir};
use ebb_cgroup::Cgroup;
use ebb_metrics::HostSample;
use ebb_reclaim::{Claim, Shares, Surroundings, Swap, share};
use ebb_units::Size;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::task::JoinHandle;

use crate::Budget;
use crate::budget::{Capacity, common_parent};
use crate::notices::{Notices, host_gaps};
use crate::parent::Parent;
use crate::record::Record;
use crate::swap::SwapWatch;
use crate::{kernel, watcher};

/// A guest whose resident size has moved by this much is looked at without waiting for its turn.
const NOTABLE_CHANGE: Size = Size::mib(4);
/// How long guests are given to take their leases back. What is left lapses by itself.
const PARTING_TIME: Duration = Duration::from_secs(2);

/// The service's settings.
#[derive(Clone, Debug)]
pub struct Options {
    /// What the guests may hold together.
    pub budget: Budget,
    /// Decide and report, but change nothing.
    pub is_dry_run: bool,
    /// A cgroup above the guests, whose `memory.low` is to follow theirs.
    pub parent: Option<Cgroup>,
}

/// One host's service. It keeps nothing that it could not find out again.
pub struct Service {
    pub(crate) runtime: RuntimeDir,
    pub(crate) options: Options,
    pub(crate) notices: Notices,
    pub(crate) started: Instant,
    has_mglru: bool,
    pub(crate) is_stopping: watch::Sender<bool>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    guests: BTreeMap<Name, Guest>,
    parent: Option<Parent>,
    swap_watch: SwapWatch,
    swap: Swap,
    capacity: Capacity,
    shares: Shares,
    held: u64,
    minimums: u64,
    has_warned_of_minimums: bool,
}

struct Guest {
    task: JoinHandle<()>,
    alarm: Arc<Notify>,
    /// `None` until its process has been found.
    record: Option<Record>,
}

impl State {
    fn records(&self) -> impl Iterator<Item = (&Name, &Record)> {
        self.guests.iter().filter_map(|(name, guest)| Some((name, guest.record.as_ref()?)))
    }
}

impl Service {
    /// How often [`Self::tick`] should be called.
    pub const TICK: Duration = Duration::from_secs(1);

    /// A service for the guests in `runtime`. It says what this host lacks.
    pub fn new(runtime: RuntimeDir, options: Options) -> Arc<Self> {
        let notices = Notices::default();
        host_gaps().into_iter().for_each(|gap| notices.say(gap, None));
        let parent = options.parent.clone().filter(|_| !options.is_dry_run).map(Parent::new);
        Arc::new(Self {
            runtime,
            options,
            notices,
            started: Instant::now(),
            has_mglru: kernel::has_mglru(),
            is_stopping: watch::Sender::new(false),
            state: Mutex::new(State { parent, ..State::default() }),
        })
    }

    /// Finds guests that have come and gone, and divides the budget. Returns those that have gone.
    pub fn tick(self: &Arc<Self>) -> Vec<Name> {
        let state = &mut *self.state.lock();
        let gone = state.guests.extract_if(.., |_, guest| guest.task.is_finished());
        let gone = gone.map(|(name, _)| name).collect();
        // A folder that cannot be read just now has the same guests as before.
        for name in self.runtime.names().unwrap_or_default() {
            state.guests.entry(name).or_insert_with_key(|name| {
                let alarm = Arc::new(Notify::new());
                let watching = watcher::watch(Arc::clone(self), name.clone(), Arc::clone(&alarm));
                Guest { task: tokio::spawn(watching), alarm, record: None }
            });
        }
        state.swap = state.swap_watch.read();
        self.divide(state);
        if let Some(parent) = &mut state.parent {
            let records = state.guests.values().filter_map(|guest| guest.record.as_ref());
            parent.follow(records, state.capacity.memory, &self.notices);
        }
        gone
    }

    fn divide(&self, state: &mut State) {
        let (mut claims, mut alarms) = (Vec::new(), Vec::new());
        (state.held, state.minimums) = (0, 0);
        for guest in state.guests.values() {
            let Some(record) = &guest.record else { continue };
            let resident = record.process.resident().unwrap_or(0);
            let moved = |bytes: u64| (bytes + resident).saturating_sub(record.resident);
            state.held += moved(record.signals.usage.held);
            state.minimums +=
                record.status.as_ref().map_or(0, |(status, _)| status.min_memory_bytes);
            claims.push(Claim { demand: moved(record.claim.demand), ..record.claim });
            alarms.push((&guest.alarm, resident.abs_diff(record.resident) >= NOTABLE_CHANGE.0));
        }
        let common = common_parent(state.records().map(|(_, record)| record.cgroup.as_ref()));
        let capacity = Capacity::read(self.options.budget, common.as_ref(), state.held);
        state.capacity = capacity.unwrap_or(state.capacity);
        let (before, now) =
            (state.shares, share(state.capacity.budget, state.capacity.limit, &claims));
        for (claim, (alarm, has_changed)) in claims.iter().zip(alarms) {
            let is_pressed = |shares: Shares| {
                shares.ceiling(claim).is_some_and(|ceiling| claim.demand > ceiling)
            };
            let must_drop_lazy = claim.lazy >= NOTABLE_CHANGE.0 && now.is_tight && !before.is_tight;
            if has_changed || must_drop_lazy || is_pressed(now) && !is_pressed(before) {
                alarm.notify_one();
            }
        }
        state.shares = now;

        let is_short = state.minimums > state.capacity.limited(|host| host.allowed);
        if is_short && !state.has_warned_of_minimums {
            tracing::warn!(
                "the budget of {} is below the guests' minimums of {}, and they keep those; raise --budget, or lower their --min-memory",
                Size(state.capacity.limited(|host| host.allowed)),
                Size(state.minimums),
            );
        }
        state.has_warned_of_minimums = is_short;
    }

    pub(crate) fn is_watching(&self, pid: u32) -> bool {
        self.state.lock().records().any(|(_, record)| record.process.pid == pid)
    }

    pub(crate) fn surroundings(&self, claim: Option<&Claim>) -> Surroundings {
        let state = self.state.lock();
        Surroundings {
            budget: state.capacity.limited(|host| host.budget),
            ceiling: claim.and_then(|claim| state.shares.ceiling(claim)),
            is_tight: state.shares.is_tight,
            is_kernels: state.shares.is_kernels,
            spares_streamers: state.shares.spares_streamers,
            swap: state.swap,
            has_mglru: self.has_mglru,
            is_dry_run: self.options.is_dry_run,
        }
    }

    /// Only a guest's own task calls this, and its entry stays for as long as that runs.
    pub(crate) fn with_record<T>(
        &self,
        name: &Name,
        act: impl FnOnce(&mut Option<Record>) -> T,
    ) -> T {
        let mut state = self.state.lock();
        act(&mut state.guests.get_mut(name).expect("a guest's entry outlives its task").record)
    }

    /// Gives every lease up, and stops watching.
    pub async fn stop(&self) {
        self.is_stopping.send_replace(true);
        self.state.lock().parent = None;
        let deadline = Instant::now() + PARTING_TIME;
        let is_done = || self.state.lock().guests.values().all(|guest| guest.task.is_finished());
        while !is_done() && Instant::now() < deadline {
            tokio::time::sleep(PARTING_TIME / 100).await;
        }
    }

    /// The metrics as of each guest's last look. This waits for no guest.
    pub fn sample(&self) -> HostSample {
        let state = self.state.lock();
        let statuses = || {
            state
                .records()
                .filter_map(|(name, record)| Some((name, record.is_up, record.status.as_ref()?)))
        };
        let guests = statuses().filter(|(_, is_up, _)| *is_up).map(|(name, _, (status, when))| {
            // A socket may be a link under another name, and labels must not repeat.
            ebb_metrics::GuestSample { name: name.to_string(), ..status.sample(when.elapsed()) }
        });
        HostSample {
            budget: state.capacity.limited(|host| host.budget),
            resident: state.held,
            minimums: state.minimums,
            configured: statuses().map(|(_, _, (status, _))| status.memory_bytes).sum(),
            memory: state.capacity.limited(|host| host.memory),
            swap: state.swap.total,
            swap_free: state.swap.free,
            is_dry_run: self.options.is_dry_run,
            guests: guests.collect(),
            policies: state
                .records()
                .map(|(name, record)| record.sample(name, state.shares.ceiling(&record.claim)))
                .collect(),
        }
    }

    /// What `ebb top` shows.
    pub fn overview(&self) -> Overview {
        let state = self.state.lock();
        Overview {
            budget_bytes: state.capacity.limited(|host| host.budget),
            resident_bytes: state.held,
            dry_run: self.options.is_dry_run,
            guests: state
                .records()
                .map(|(name, record)| record.watched(name, state.shares.ceiling(&record.claim)))
                .collect(),
        }
    }
}
