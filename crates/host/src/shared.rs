//! What the service's loop and the guests' tasks share.

use std::collections::BTreeMap;
use std::time::Duration;

use ebb_api::Name;
use ebb_reclaim::{Decision, Policy, Swap};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::budget::Capacity;
use crate::guest::Guest;
use crate::notices::Notices;
use crate::oom::Kills;
use crate::{Charges, Kernel};

pub(crate) type Listener = Box<dyn Fn(&Name, Decision) + Send + Sync>;

pub(crate) struct Shared {
    pub kernel: Box<dyn Kernel>,
    pub is_dry_run: bool,
    pub notices: Notices,
    pub started: Instant,
    pub is_stopping: watch::Sender<bool>,
    /// Brings the loop's next step forward.
    pub has_news: Notify,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    /// Those whose processes have been found.
    pub guests: BTreeMap<Name, Guest>,
    pub policy: Policy,
    pub swap: Swap,
    pub capacity: Capacity,
    pub kills: Kills,
    pub listener: Option<Listener>,
    /// When someone last asked for a report or an explanation.
    pub read_at: Option<Duration>,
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

    /// Brings the kernel's figures for each guest up to date, and returns what the guests cost.
    pub fn measure(&mut self, now: Duration, kernel: &dyn Kernel) -> Charges {
        self.guests.values_mut().for_each(|guest| guest.sample(now, self.swap.latency));
        let charges = Charges::new(
            &self.guests.values().map(Guest::usage).collect::<Vec<_>>(),
            kernel.pool(),
        );
        self.guests
            .values_mut()
            .zip(&charges.guests)
            .for_each(|(guest, &charge)| guest.charge = charge);
        charges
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
}
