//! The policy: one loop for the whole host, which finds the need and meets it from the cheapest
//! offers. Each step's module imports only those of earlier steps.
//!
//! | Step | Module | Job |
//! |---|---|---|
//! | 1 | `need` | finds how much memory the host wants back |
//! | 2 | `offers` | prices what each guest could give, using `costs` and `chance` |
//! | 3 | `choice` | turns the cheapest offers into orders |
//! | | `leases` | sets what stays in force until the next step, using `share` and `oom` |
//! | 4 | `feedback` | records what reclaim has cost and gained |
//!
//! The feedback reaches the next round of offers through each guest's `account`.

mod account;
mod chance;
mod choice;
mod costs;
mod feedback;
mod leases;
mod math;
mod need;
mod offers;
mod oom;
mod settings;
mod share;

use std::time::Duration;

pub use self::account::{Account, Activity, Estimate};
use self::choice::Choice;
pub use self::choice::Task;
pub use self::feedback::Outcome;
use self::need::GrowthTracker;
pub use self::need::Need;
pub use self::offers::Offer;
use self::offers::Pricing;
pub use self::settings::Settings;
use crate::{Action, HostState, Observation};

/// The policy for one host.
#[derive(Debug, Default)]
pub struct Policy {
    settings: Settings,
    growth: GrowthTracker,
    /// The host's state as of the last step, and the costs that have been measured so far.
    pricing: Pricing,
    /// When the host last had an idle CPU.
    idle_cpu_at: Duration,
}

impl Policy {
    /// Creates a policy that has measured nothing yet.
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Returns the orders to start, and updates each account's leases and its share of the budget.
    pub fn step(
        &mut self,
        now: Duration,
        host: &HostState,
        accounts: &mut [&mut Account],
    ) -> Vec<Task> {
        if host.idle_cpus > 0 {
            self.idle_cpu_at = now;
        }
        let need = need::assess(now, host, accounts, &mut self.growth);

        offers::guess_leftovers(accounts);
        self.pricing = Pricing::new(now, *host, need, self.pricing.costs, accounts);

        let choice = Choice {
            pricing: &self.pricing,
            settings: self.settings,
            idle_cpu_at: self.idle_cpu_at,
        };
        let tasks = choice.choose(accounts);
        leases::update(&self.pricing, accounts);
        tasks
    }

    /// Updates a guest's account with a new observation. Call this for each guest before
    /// [`Self::step`], and for an order's guest before [`Self::finish`].
    pub fn observe(&self, now: Duration, account: &mut Account, observed: Observation) {
        feedback::observe(account, now, observed, &self.pricing, self.settings);
    }

    /// Updates a guest's account, and the host's measured costs, with the outcome of an order.
    pub fn finish(&mut self, now: Duration, account: &mut Account, outcome: Outcome) {
        if let Some((action, cost)) = feedback::finish(account, now, outcome) {
            self.pricing.costs.record(action, cost);
        }
    }

    /// The need as of the last step.
    pub fn need(&self) -> Need {
        self.pricing.need
    }

    /// A guest's offers, cheapest first.
    pub fn offers(&self, account: &Account) -> Vec<Offer> {
        let mut offers = self.pricing.offers(account);
        offers.sort_by(|one, other| one.price.total_cmp(&other.price));
        offers
    }

    /// The CPU seconds that an action has taken for each byte on this host, or `None` until that
    /// has been measured.
    pub fn measured_cost(&self, action: Action) -> Option<f64> {
        self.pricing.costs.measured(action)
    }
}
