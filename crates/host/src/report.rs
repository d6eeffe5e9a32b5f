//! Builds what the service reports of the host and its guests, for the metrics and for `ebb why`.

use std::time::Duration;

use ebb_api::{Explanation, GuestReport, HostNeed, HostReport, Name, PricedOffer, Status};
use ebb_reclaim::{Action, Activity, Need, Offer, Policy, Swap};
use strum::VariantArray;

use crate::Charges;
use crate::decision_log::millis_per_mib;
use crate::guest::Guest;
use crate::shared::State;

/// Reports the host and all its guests.
pub(crate) fn host(
    now: Duration,
    state: &State,
    charges: &Charges,
    is_dry_run: bool,
) -> HostReport {
    let State { guests, policy, capacity, swap, .. } = state;
    let cost = |&action: &Action| Some((action.into(), policy.measured_cost(action)?));
    let statuses = guests.values().filter_map(Guest::last_status);
    HostReport {
        budget: capacity.limited(capacity.budget),
        resident: guests.values().map(|guest| guest.measurement.held).sum(),
        charged: charges.total,
        need: host_need(policy.need()),
        costs: Action::VARIANTS.iter().filter_map(cost).collect(),
        oom_killed: state.oom_kills.guests,
        minimums: state.minimums(),
        configured: statuses.map(|status| status.memory_bytes).sum(),
        memory: capacity.limited(capacity.memory.total),
        swap: swap.total,
        swap_free: swap.free,
        is_dry_run,
        guests: guests.iter().map(|(name, guest)| guest_report(now, name, guest, *swap)).collect(),
    }
}

fn host_need(need: Need) -> HostNeed {
    HostNeed {
        capacity_bytes: need.capacity,
        charged_bytes: need.charged,
        headroom_bytes: need.headroom,
        need_bytes: need.bytes,
        deficit_bytes: need.deficit,
    }
}

/// Reports a guest's offers and recent decisions, for `ebb why`.
pub(crate) fn explain(
    now: Duration,
    guest: &Guest,
    policy: &Policy,
    is_dry_run: bool,
) -> Explanation {
    let priced = |offer: Offer| PricedOffer {
        action: <&str>::from(offer.action).into(),
        bytes: offer.bytes,
        price_ms: millis_per_mib(offer.price),
        cpu_ms: millis_per_mib(offer.cpu_price),
        chance: offer.chance,
        for_headroom: offer.is_for_headroom,
    };
    Explanation {
        activity: <&str>::from(guest.account.estimate.activity).into(),
        idle_seconds: now.saturating_sub(guest.last_active.at()).as_secs(),
        dry_run: is_dry_run,
        granted: None,
        need: host_need(policy.need()),
        offers: policy.offers(&guest.account).into_iter().map(priced).collect(),
        decisions: guest.decision_log.recent(now),
    }
}

fn guest_report(now: Duration, name: &Name, guest: &Guest, swap: Swap) -> GuestReport {
    // The VMM's last reply is aged to the present.
    let status = guest.status.as_ref().filter(|_| guest.is_up).map(|(status, received)| Status {
        statistics: status.statistics.map(|stats| stats.aged(now - *received)),
        uptime_seconds: status.uptime_seconds.saturating_add((now - *received).as_secs()),
        ..status.clone()
    });
    let estimate = guest.account.estimate;
    let can_trim = status.as_ref().is_some_and(|status| status.trimmable_balloon().is_ok());
    let (trimmable, rest) = guest.account.savings();
    let may_park = estimate.activity == Activity::Sleeping && swap.obstacle().is_none();
    GuestReport {
        name: name.to_string(),
        vmm: guest.vmm.kind(),
        uid: guest.vmm.uid(),
        status,
        charge: guest.charge,
        trimmable: can_trim.then_some(trimmable),
        parkable: if may_park { rest.min(swap.room()) } else { 0 },
        workingset: guest.measurement.workingset,
        stall: guest.measurement.stall,
        estimated_stall: estimate.stall,
        major_faults: guest.measurement.major_faults,
        refault_rate: estimate.refault_rate,
        working_set: estimate.working_set,
        activity: estimate.activity.into(),
        ceiling: estimate.ceiling,
        protected: guest.protected,
        shortfall: estimate.shortfall,
        last_decision: guest.decision_log.last(now),
        decisions: guest.decision_log.counts().collect(),
        reclaimed: guest
            .decision_log
            .reclaimed()
            .map(|(action, total)| (action, total.bytes, total.cpu))
            .collect(),
    }
}
