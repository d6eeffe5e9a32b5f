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
use crate::charge::scaled;
use crate::guest::Guest;
use crate::notices::Notices;
use crate::oom::Kills;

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
    /// The sum of [`Guest::droppable_cache`].
    pub droppable_cache: u64,
    pub kills: Kills,
    pub listener: Option<Listener>,
}

impl State {
    /// The sum of the guests' minimums.
    pub fn minimums(&self) -> u64 {
        self.guests
            .values()
            .filter_map(Guest::last_status)
            .map(|status| status.min_memory_bytes)
            .sum()
    }

    /// A guest's part of the page cache that has to go.
    pub fn excess_cache(&self, guest: &Guest) -> u64 {
        let own = guest.droppable_cache();
        scaled(self.capacity.excess_cache, own, self.droppable_cache).min(own)
    }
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
            budget: state.capacity.limited(state.capacity.for_held),
            room: state.shares.room(&claim.unwrap_or_default()),
            excess_cache: state.guests.get(name).map_or(0, |guest| state.excess_cache(guest)),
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
