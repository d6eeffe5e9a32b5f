//! What the service's loop and the guests' tasks share.

use std::collections::BTreeMap;
use std::time::Duration;

use ebb_api::Name;
use ebb_reclaim::{Decision, Policy, Swap};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::budget::Capacity;
use crate::gaps::GapWarnings;
use crate::guest::Guest;
use crate::oom::OomKills;
use crate::{Charges, Kernel};

pub(crate) type Listener = Box<dyn Fn(&Name, Decision) + Send + Sync>;

pub(crate) struct Shared {
    pub kernel: Box<dyn Kernel>,
    pub is_dry_run: bool,
    pub gap_warnings: GapWarnings,
    pub started: Instant,
    pub is_stopping: watch::Sender<bool>,
    /// Notified by a guest's task when an order has ended, which brings the loop's next step
    /// forward.
    pub order_ended: Notify,
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    /// The guests whose processes have been found. Each guest's task adds and removes its own
    /// entry.
    pub guests: BTreeMap<Name, Guest>,
    pub policy: Policy,
    pub swap: Swap,
    pub capacity: Capacity,
    pub oom_kills: OomKills,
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

    /// What users' guests hold that cannot be offloaded, beyond an equal share of the budget for each
    /// user. It counts as another program's memory, or one user could have all the others' taken.
    pub fn outside_budget(&self) -> u64 {
        let mut by_user = BTreeMap::<_, u64>::new();
        for guest in self.guests.values() {
            let held = guest.measurement.out_of_reach.min(guest.resident);
            *by_user.entry(guest.vmm.uid()).or_default() += held;
        }
        let share = self.capacity.allowed / by_user.len().max(1) as u64;
        by_user.remove(&None);
        by_user.values().map(|held| held.saturating_sub(share)).sum()
    }

    /// Brings the kernel's figures for each guest up to date, and returns what the guests cost.
    pub fn measure(&mut self, now: Duration, kernel: &dyn Kernel) -> Charges {
        for guest in self.guests.values_mut() {
            guest.sample(now, self.swap.latency);
        }
        let usage: Vec<_> = self.guests.values().map(Guest::usage).collect();
        let charges = Charges::new(&usage, kernel.pool());
        for (guest, &charge) in self.guests.values_mut().zip(&charges.guests) {
            guest.charge = charge;
        }
        charges
    }
}

impl Shared {
    /// The time since the service started.
    pub fn now(&self) -> Duration {
        self.started.elapsed()
    }

    /// Calls `act` with a guest's record. Returns `None` if the guest has gone.
    pub fn with_guest<T>(&self, name: &Name, act: impl FnOnce(&mut Guest) -> T) -> Option<T> {
        self.state.lock().guests.get_mut(name).map(act)
    }
}
