//! What the service's tick and the guests' tasks share.

use std::collections::BTreeMap;
use std::time::Duration;

use ebb_api::Name;
use ebb_reclaim::{Decision, HostState, Shares, Swap};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::Instant;

use crate::Kernel;
use crate::budget::Capacity;
use crate::guest::Guest;
use crate::notices::Notices;

pub(crate) type Listener = Box<dyn Fn(&Name, Decision) + Send + Sync>;

pub(crate) struct Shared {
    pub kernel: Box<dyn Kernel>,
    pub has_mglru: bool,
    pub is_dry_run: bool,
    pub notices: Notices,
    pub started: Instant,
    pub is_stopping: watch::Sender<bool>,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    /// Those whose processes have been found.
    pub guests: BTreeMap<Name, Guest>,
    pub swap: Swap,
    pub capacity: Capacity,
    pub shares: Shares,
    pub listener: Option<Listener>,
}

impl Shared {
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Returns `None` if the guest has gone.
    pub fn with_guest<T>(&self, name: &Name, act: impl FnOnce(&mut Guest) -> T) -> Option<T> {
        self.state.lock().guests.get_mut(name).map(act)
    }

    /// The host, as one guest's policy sees it.
    pub fn host_state(&self, name: &Name) -> HostState {
        let state = self.state.lock();
        let claim = state.guests.get(name).and_then(Guest::claim);
        HostState {
            budget: state.capacity.limited(state.capacity.budget),
            ceiling: claim.and_then(|claim| state.shares.ceiling(&claim)),
            is_tight: state.shares.is_tight,
            kernel_enforces_limit: state.shares.kernel_enforces_limit,
            streamers_count_as_working: state.shares.streamers_count_as_working,
            swap: state.swap,
            has_mglru: self.has_mglru,
            is_dry_run: self.is_dry_run,
        }
    }
}
