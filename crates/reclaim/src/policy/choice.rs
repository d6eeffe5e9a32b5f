//! Step 3, the choice: turn the cheapest offers into orders, until the need is met.

use std::time::Duration;

use super::account::{Account, Pending};
use super::math::to_u64;
use super::offers::{Offer, Pricing};
use super::settings::Settings;
use crate::mechanisms::Order;
use crate::tuning::*;
use crate::{Action, Decision, HostState, Reason};

/// An order for one guest. Its outcome must be given to [`Policy::finish`](crate::Policy::finish).
#[derive(Clone, Copy, Debug)]
pub struct Task {
    /// The index of the guest's account.
    pub guest: usize,
    /// What to do.
    pub order: Order,
    /// After this time the caller should cancel the order as soon as the host has a deficit,
    /// because the guest gets no other order while this one runs.
    pub timeout: Duration,
}

/// The part of the need that cheaper offers have not met.
struct Unmet {
    need: u64,
    /// The deficit that no running order covers. Idle guests give memory for it.
    deficit: u64,
    /// The deficit that later orders for cheaper offers cannot cover either. Active guests give
    /// memory only for this part.
    deficit_for_active: u64,
}

impl Unmet {
    /// Counts what a running order will free.
    fn count_running(&mut self, bytes: u64) {
        self.deficit = self.deficit.saturating_sub(bytes);
        self.count_planned(bytes);
    }

    /// Counts what later orders can free, so that no more expensive offer is taken in its place. A
    /// deficit cannot wait for those orders, so other idle guests still give memory for it.
    fn count_planned(&mut self, bytes: u64) {
        self.need = self.need.saturating_sub(bytes);
        self.deficit_for_active = self.deficit_for_active.saturating_sub(bytes);
    }
}

/// Why an offer is taken, and how much the host wants from it.
#[derive(Clone, Copy)]
struct Request {
    reason: Reason,
    bytes: u64,
}

/// The inputs of one step's choice.
pub(super) struct Choice<'a> {
    pub pricing: &'a Pricing,
    pub settings: Settings,
    /// When the host last had an idle CPU.
    pub idle_cpu_at: Duration,
}

impl Choice<'_> {
    /// Returns the orders to start, and records each in its guest's account.
    pub fn choose(&self, accounts: &mut [&mut Account]) -> Vec<Task> {
        let Pricing { now, need, .. } = *self.pricing;
        let offers = self.collect_offers(accounts);

        let mut unmet =
            Unmet { need: need.bytes, deficit: need.deficit, deficit_for_active: need.deficit };
        // An overdue order may never end, so it neither holds a slot nor counts towards the need.
        let mut running = 0;
        for pending in accounts.iter().filter_map(|account| account.pending_on_time(now)) {
            unmet.count_running(pending.gain);
            running += 1;
        }

        let mut tasks = Vec::new();
        // Only the cheapest acceptable offer of each guest counts in a step.
        let mut is_counted = vec![false; accounts.len()];
        for (guest, offer) in offers {
            let account = &mut *accounts[guest];
            let is_overdue = account.pending.is_some() && account.pending_on_time(now).is_none();
            if is_overdue || is_counted[guest] {
                continue;
            }
            let Some(request) = self.request(account, &offer, &unmet) else { continue };
            is_counted[guest] = true;
            let is_ready = account.pending.is_none() && !account.observed.awaits_stats;
            if is_ready && running < self.slots(request.reason) {
                let pending = self.start(account, &offer, request);
                tasks.push(Task { guest, order: pending.order, timeout: pending.due - now });
                unmet.count_running(pending.gain);
                running += 1;
            }
            unmet.count_planned(left_for_later(account, &offer, request.reason));
        }
        tasks
    }

    /// The offers of all the guests that may have to give memory, cheapest first, each with the
    /// index of its guest.
    fn collect_offers(&self, accounts: &mut [&mut Account]) -> Vec<(usize, Offer)> {
        let mut offers = Vec::new();
        for (guest, account) in accounts.iter_mut().enumerate() {
            if self.pricing.need.bytes > 0 || account.has_idled_for(self.settings.reclaim_idle) {
                self.report_swap_obstacle(account);
                offers.extend(self.pricing.offers(account).into_iter().map(|offer| (guest, offer)));
            }
        }
        offers.sort_by(|(_, one), (_, other)| one.price.total_cmp(&other.price));
        offers
    }

    /// Records why a guest cannot go to swap, unless that is the reason that was last recorded.
    fn report_swap_obstacle(&self, account: &mut Account) {
        if let Some(reason) = self.pricing.swap_obstacle(account)
            && account.reported_obstacle != Some(reason)
        {
            account.decide(Action::Hold, reason);
            account.reported_obstacle = Some(reason);
        }
    }

    /// Returns `None` if the host has no reason to take this offer.
    fn request(&self, account: &Account, offer: &Offer, unmet: &Unmet) -> Option<Request> {
        let deficit = if account.is_starting(self.pricing.now) {
            // A new job may end before reclaim from it could help, so it may also use the budget's
            // reserve.
            unmet.deficit_for_active.saturating_sub(self.pricing.host.budget / RESERVE_DIVISOR)
        } else if account.is_active() {
            unmet.deficit_for_active
        } else {
            unmet.deficit
        };
        if deficit > 0 {
            Some(Request { reason: Reason::Budget, bytes: deficit })
        } else if account.has_idled_for(self.settings.reclaim_idle) && offer.chance <= MAX_RISK {
            Some(Request { reason: Reason::Idle, bytes: u64::MAX })
        } else if unmet.need > 0 && offer.is_for_headroom {
            Some(Request { reason: Reason::Headroom, bytes: unmet.need })
        } else {
            None
        }
    }

    /// How many orders may run at once. Reclaim that can wait gets half of the idle CPUs, or one
    /// CPU if the host has had no idle CPU for some time.
    fn slots(&self, reason: Reason) -> usize {
        let HostState { cpus, idle_cpus, .. } = self.pricing.host;
        let has_waited = self.pricing.now >= self.idle_cpu_at + REACTION_TIME;
        match reason {
            _ if self.settings.is_dry_run => usize::MAX,
            Reason::Budget => cpus.max(2),
            _ => idle_cpus.div_ceil(2).max(has_waited.into()),
        }
    }

    /// Makes an order from an offer, and records it as the guest's pending order.
    fn start(&self, account: &mut Account, offer: &Offer, request: Request) -> Pending {
        let now = self.pricing.now;
        let gain = self.gain_of_one_order(account, offer, request);
        let fraction = if offer.action.is_trim() { 1.0 } else { gain as f64 / offer.bytes as f64 };
        let expected_time = Duration::from_secs_f64(offer.work as f64 * offer.cost * fraction);
        let timeout =
            if self.settings.is_dry_run { HALF_LIFE } else { 2 * expected_time + REACTION_TIME };
        let pending = Pending {
            order: self.order(account, offer, request.reason, gain),
            reason: request.reason,
            gain,
            work: offer.work,
            held: account.observed.held,
            started: now,
            due: now + timeout,
        };
        account.pending = Some(pending);
        account.decisions.push(Decision {
            action: offer.action,
            reason: request.reason,
            bytes: gain,
            price: Some(offer.price),
        });
        pending
    }

    /// How much of an offer one order should take.
    fn gain_of_one_order(&self, account: &Account, offer: &Offer, request: Request) -> u64 {
        let is_active = account.is_active();
        if offer.action == Action::Trim && is_active {
            return offer.bytes.min(request.bytes.max(MIN_GAIN));
        }
        if offer.action.is_trim() || offer.action == Action::DropLazy {
            return offer.bytes;
        }
        let mut slice = to_u64(SLICE.as_secs_f64() / offer.cost);
        // A remainder that is too small for an offer of its own goes with the last slice.
        if self.settings.is_dry_run || offer.bytes.saturating_sub(slice) < MIN_GAIN {
            slice = offer.bytes;
        }
        // Any offload of an active guest may reach its working set, so each takes only a small part
        // of the guest, and a smaller one when there is no hurry.
        if is_active && offer.action == Action::Offload {
            let divisor = match request.reason {
                Reason::Budget => SHARE_DIVISOR,
                _ => SHARE_DIVISOR * SHARE_DIVISOR / 2,
            };
            slice = slice.min(account.observed.held / divisor);
        }
        let least = if is_active { MIN_GAIN / 4 } else { MIN_GAIN };
        offer.bytes.min(request.bytes.min(slice).max(least))
    }

    fn order(&self, account: &Account, offer: &Offer, reason: Reason, gain: u64) -> Order {
        let guest = &account.observed;
        let bytes = match offer.action {
            Action::TrimFree => offer.work,
            Action::Trim if account.is_active() => gain,
            Action::Trim | Action::TrimByInit => u64::MAX,
            _ => gain,
        };
        let required_idle_time = if reason == Reason::Idle {
            self.settings.reclaim_idle
        } else {
            (!account.is_active()).then_some(SETTLE_TIME)
        };
        Order {
            action: offer.action,
            bytes,
            floor_bytes: if guest.minimum > 0 { guest.floor() } else { 0 },
            keep_bytes: self.balloon_to_keep(account, offer.action, reason),
            idle_ms: required_idle_time.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX)),
            may_swap: false,
        }
    }

    /// The most that a trim should leave in the guest's balloon.
    fn balloon_to_keep(&self, account: &Account, action: Action, reason: Reason) -> u64 {
        let guest = &account.observed;
        if reason != Reason::Budget && self.pricing.need.largest_balloon(guest) == 0 {
            return 0;
        }
        // An active guest would fill its page cache again at once, so its whole balloon stays.
        if action == Action::Trim && account.is_active() {
            return guest.size;
        }
        // While scattered free pages stay in the balloon, the next job cannot allocate them, and
        // gets whole huge pages instead.
        let scattered = guest.balloon.map_or(0, |balloon| balloon.actual) + guest.unreported_free();
        scattered.min(guest.size / SHARE_DIVISOR).max(account.leases.balloon)
    }
}

/// What later orders can take of an offer, after the guest's pending order. An active guest's price
/// rises as it shrinks, so under a tight budget its offer stays the cheapest only down to its
/// share.
fn left_for_later(account: &Account, offer: &Offer, reason: Reason) -> u64 {
    let stops_at_share = account.is_active() && reason == Reason::Budget;
    let share = if stops_at_share { account.estimate.ceiling.unwrap_or(0) } else { 0 };
    let available = offer.bytes.min(account.observed.held.saturating_sub(share));
    available.saturating_sub(account.pending.map_or(0, |pending| pending.gain))
}
