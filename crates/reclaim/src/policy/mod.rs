//! The one loop for the host: find the need, and meet it from the cheapest offers.
//!
//! | Module | Holds |
//! |---|---|
//! | `need` | how much memory the host wants back |
//! | `offers` | what each guest could give, and at what price |
//! | `account` | the feedback: what a guest has paid for what was taken |
//! | `leases` | what stands between steps: balloons, protection, limits on growth and on fetching, and OOM scores |

mod account;
mod leases;
mod need;
mod offers;
mod oom;
mod share;

use std::time::Duration;

use self::account::Pending;
pub use self::account::{Account, Activity, Estimate, Outcome};
pub use self::leases::Leases;
pub use self::need::Need;
use self::need::Surge;
use self::offers::Market;
pub use self::offers::Offer;
use crate::mechanisms::Order;
use crate::tuning::*;
use crate::{Action, Decision, HostState, Reason};

/// The operator's choices.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// A guest that has been idle for this long gives up all that it can, even if the host has no need.
    pub reclaim_idle: Option<Duration>,
    /// No order is carried out, so none has an outcome.
    pub is_dry_run: bool,
}

/// An order for one guest. Its outcome must be given to [`Policy::finish`].
#[derive(Clone, Copy, Debug)]
pub struct Task {
    /// The index of the guest's account.
    pub guest: usize,
    /// What to do.
    pub order: Order,
    /// After this long the order is to be cancelled as soon as there is a deficit, since it keeps others from the guest.
    pub timeout: Duration,
}

/// The policy for one host.
#[derive(Debug, Default)]
pub struct Policy {
    settings: Settings,
    surge: Surge,
    market: Market,
    /// When the host last had an idle CPU.
    idle_at: Duration,
}

/// The part of the need that cheaper offers have not met.
struct Left {
    need: u64,
    deficit: u64,
    /// What guests that are at work have to make up of the deficit.
    deficit_of_workers: u64,
}

impl Left {
    /// Counts what an order in progress will gain.
    fn take(&mut self, bytes: u64) {
        self.deficit = self.deficit.saturating_sub(bytes);
        self.expect(bytes);
    }

    /// Counts what later orders can gain, so that no dearer offer is taken in its place. A deficit cannot wait, so it
    /// is still taken from other idle guests meanwhile.
    fn expect(&mut self, bytes: u64) {
        self.need = self.need.saturating_sub(bytes);
        self.deficit_of_workers = self.deficit_of_workers.saturating_sub(bytes);
    }
}

impl Policy {
    /// A policy that has measured nothing yet.
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// The need as of the last step.
    pub fn need(&self) -> Need {
        self.market.need
    }

    /// The CPU seconds that an action has taken for each byte on this host, or `None` until that has been measured.
    pub fn measured_cost(&self, action: Action) -> Option<f64> {
        self.market.costs.measured(action)
    }

    /// What a guest offers, cheapest first.
    pub fn offers(&self, account: &Account) -> Vec<Offer> {
        let mut offers = self.market.offers(account);
        offers.sort_by(|one, other| one.price.total_cmp(&other.price));
        offers
    }

    /// Takes in what is known of a guest. Call this for each before a step, and before [`Self::finish`].
    pub fn observe(&self, now: Duration, account: &mut Account, seen: crate::Observation) {
        account.observe(now, seen, &self.market, &self.settings);
    }

    /// Returns the orders to start, and brings each account's leases and estimate up to date.
    pub fn step(
        &mut self,
        now: Duration,
        host: &HostState,
        accounts: &mut [&mut Account],
    ) -> Vec<Task> {
        let need = self.surge.need(now, host, accounts);
        self.market = Market::new(now, *host, need, self.market.costs, accounts);
        if host.idle_cpus > 0 {
            self.idle_at = now;
        }
        Account::guess_leftovers(accounts);
        let tasks = self.choose(now, accounts);
        leases::update(&self.market, accounts);
        tasks
    }

    /// Learns from how an order has ended.
    pub fn finish(&mut self, now: Duration, account: &mut Account, outcome: Outcome) {
        if let Some((action, cost)) = account.finish(now, outcome) {
            self.market.costs.learn(action, cost);
        }
    }

    fn choose(&mut self, now: Duration, accounts: &mut [&mut Account]) -> Vec<Task> {
        let Need { deficit, bytes: need, .. } = self.market.need;
        let mut left = Left { need, deficit, deficit_of_workers: deficit };
        let mut offers = Vec::new();
        for (guest, account) in accounts.iter_mut().enumerate() {
            if need > 0 || account.is_past(self.settings.reclaim_idle) {
                account.report_obstacle(self.market.swap_obstacle(account));
                offers.extend(self.market.offers(account).into_iter().map(|offer| (guest, offer)));
            }
        }
        offers.sort_by(|(_, one), (_, other)| one.price.total_cmp(&other.price));

        // An order that is overdue may never end, so it neither holds a slot nor counts towards the need.
        let mut running = 0;
        for pending in accounts.iter().filter_map(|account| account.pending_at(now)) {
            left.take(pending.gain);
            running += 1;
        }
        let mut tasks = Vec::new();
        let mut has_offered = vec![false; accounts.len()];
        for (guest, offer) in offers {
            let account = &mut *accounts[guest];
            let deficit = if account.is_starting(now) {
                // Its job may end before a cut could help, so it has the budget's reserve too.
                left.deficit_of_workers.saturating_sub(self.market.host.budget / RESERVE_DIVISOR)
            } else if account.is_at_work() {
                left.deficit_of_workers
            } else {
                left.deficit
            };
            let (reason, wanted) = if deficit > 0 {
                (Reason::Budget, deficit)
            } else if account.is_past(self.settings.reclaim_idle) && offer.chance <= MAX_RISK {
                (Reason::Idle, u64::MAX)
            } else if left.need > 0 && offer.is_for_headroom {
                (Reason::Headroom, left.need)
            } else {
                continue;
            };
            let is_overdue = account.pending.is_some() && account.pending_at(now).is_none();
            if is_overdue || std::mem::replace(&mut has_offered[guest], true) {
                continue;
            }
            let is_ready = account.pending.is_none() && !account.seen.is_awaited;
            if is_ready && running < self.slots(now, reason) {
                tasks.push(self.take(now, guest, account, offer, reason, wanted));
                left.take(account.pending.map_or(0, |pending| pending.gain));
                running += 1;
            }
            left.expect(account.rest_of(&offer, reason));
        }
        tasks
    }

    /// How many orders may run at once. Work that can wait gets half of the idle CPUs, or one CPU on a host that has
    /// had none for some time.
    fn slots(&self, now: Duration, reason: Reason) -> usize {
        let HostState { cpus, idle_cpus, .. } = self.market.host;
        let has_waited = now >= self.idle_at + REACTION_TIME;
        match reason {
            _ if self.settings.is_dry_run => usize::MAX,
            Reason::Budget => cpus.max(2),
            _ => idle_cpus.div_ceil(2).max(has_waited.into()),
        }
    }

    fn take(
        &self,
        now: Duration,
        guest: usize,
        account: &mut Account,
        offer: Offer,
        reason: Reason,
        wanted: u64,
    ) -> Task {
        let is_dry_run = self.settings.is_dry_run;
        let (mut order, gain) = account.order_for(&offer, reason, wanted, &self.settings);
        if leases::largest_balloon(&account.seen, &self.market.need) == 0
            && reason != Reason::Budget
        {
            order.keep_bytes = 0;
        }
        let share = if offer.action.is_trim() { 1.0 } else { gain as f64 / offer.bytes as f64 };
        let expected = Duration::from_secs_f64(offer.work as f64 * offer.cost * share);
        let time = if is_dry_run { HALF_LIFE } else { 2 * expected + REACTION_TIME };
        account.pending = Some(Pending {
            order,
            reason,
            gain,
            work: offer.work,
            held: account.seen.held,
            started: now,
            due: now + time,
        });
        account.decisions.push(Decision {
            action: offer.action,
            reason,
            bytes: gain,
            price: Some(offer.price),
        });
        Task { guest, order, timeout: time }
    }
}

/// What is left of an amount that halves in each `half_life`.
fn faded(amount: f64, time: Duration, half_life: Duration) -> f64 {
    amount * (-time.div_duration_f64(half_life)).exp2()
}

#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the cast saturates, and a fraction of a byte is nothing"
)]
fn bytes(amount: f64) -> u64 {
    amount as u64
}
