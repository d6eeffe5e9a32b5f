//! What the service says of a guest: in its log, in the metrics, and to `ebb why`.

use std::collections::BTreeMap;
use std::time::Duration;

use ebb_api::{Explanation, GuestReport, HostNeed, LastDecision, Name, PricedOffer, Status};
use ebb_reclaim::{Action, Activity, Decision, Need, Offer, Outcome, Policy, Reason, Swap};

use crate::guest::Guest;
use crate::history::{self, History, millis_per_mib};

/// What has been done about one guest.
pub(crate) struct Ledger {
    history: History,
    decisions: BTreeMap<(Action, Reason), u64>,
    reclaimed: BTreeMap<Action, (u64, Duration)>,
}

impl Default for Ledger {
    /// Prometheus sees no increase in a counter that first appears above 0, so those that alerts use start at 0.
    fn default() -> Self {
        let back_offs = [Reason::Refaults, Reason::Stall, Reason::DiskReads, Reason::Distress];
        let alerted = back_offs.into_iter().map(|reason| (Action::BackOff, reason)).chain([
            (Action::Protect, Reason::Refaults),
            (Action::Protect, Reason::Stall),
            (Action::Release, Reason::NoProgress),
        ]);
        let ways =
            [Action::DropLazy, Action::Trim, Action::Offload, Action::Park, Action::DropCache];
        Self {
            history: History::default(),
            decisions: alerted.map(|decision| (decision, 0)).collect(),
            reclaimed: ways.map(|action| (action, Default::default())).into(),
        }
    }
}

impl Ledger {
    /// Counts a decision and logs it. One that repeats the last is logged only for debugging.
    pub fn record(&mut self, now: Duration, name: &Name, decision: Decision, is_dry_run: bool) {
        *self.decisions.entry((decision.action, decision.reason)).or_default() += 1;
        let is_repeat = self.history.record(now, decision);
        let would = if is_dry_run { "would " } else { "" };
        let line = format_args!("{name}: {would}{}", history::describe(decision));
        let labels: [&str; 2] = [decision.action.into(), decision.reason.into()];
        if is_repeat && decision.action != Action::BackOff {
            tracing::debug!(action = %labels[0], reason = %labels[1], "{line}");
        } else {
            tracing::info!(action = %labels[0], reason = %labels[1], "{line}");
        }
    }

    pub fn add_outcome(&mut self, action: Action, outcome: Outcome) {
        let (bytes, cpu) =
            self.reclaimed.entry(if action.is_trim() { Action::Trim } else { action }).or_default();
        *bytes += outcome.freed;
        *cpu += outcome.cpu;
    }
}

pub(crate) fn host_need(need: Need) -> HostNeed {
    HostNeed {
        capacity_bytes: need.capacity,
        charged_bytes: need.charged,
        headroom_bytes: need.headroom,
        need_bytes: need.bytes,
        deficit_bytes: need.deficit,
    }
}

impl Guest {
    pub fn explain(&self, now: Duration, policy: &Policy, is_dry_run: bool) -> Explanation {
        let priced = |offer: Offer| PricedOffer {
            action: <&str>::from(offer.action).into(),
            bytes: offer.bytes,
            price_ms: millis_per_mib(offer.price),
            cpu_ms: millis_per_mib(offer.cpu_price),
            chance: offer.chance,
            for_headroom: offer.is_for_headroom,
        };
        Explanation {
            activity: <&str>::from(self.account.estimate.activity).into(),
            idle_seconds: now.saturating_sub(self.last_active.at()).as_secs(),
            dry_run: is_dry_run,
            need: host_need(policy.need()),
            offers: policy.offers(&self.account).into_iter().map(priced).collect(),
            decisions: self.ledger.history.report(now),
        }
    }

    pub fn report(&self, now: Duration, name: &Name, swap: Swap) -> GuestReport {
        let status = self.status.as_ref().filter(|_| self.is_up).map(|(status, received)| Status {
            statistics: status.statistics.map(|stats| stats.aged(now - *received)),
            uptime_seconds: status.uptime_seconds.saturating_add((now - *received).as_secs()),
            ..status.clone()
        });
        let estimate = self.account.estimate;
        let ledger = &self.ledger;
        let can_trim = status.as_ref().is_some_and(|status| status.trimmable_balloon().is_ok());
        let (trimmable, rest) = self.account.savings();
        let may_park = estimate.activity == Activity::Sleeping && swap.obstacle().is_none();
        GuestReport {
            name: name.to_string(),
            vmm: self.vmm.kind(),
            status,
            charge: self.charge,
            trimmable: can_trim.then_some(trimmable),
            parkable: if may_park { rest.min(swap.room()) } else { 0 },
            workingset: self.measurement.workingset,
            stall: self.measurement.stall,
            estimated_stall: estimate.stall,
            major_faults: self.measurement.major_faults,
            refault_rate: estimate.refault_rate,
            working_set: estimate.working_set,
            activity: estimate.activity.into(),
            ceiling: estimate.ceiling,
            protected: self.protected,
            shortfall: estimate.shortfall,
            last_decision: ledger.history.last().map(|(decision, at)| LastDecision {
                action: <&str>::from(decision.action).into(),
                reason: <&str>::from(decision.reason).into(),
                age_seconds: (now - at).as_secs(),
            }),
            decisions: ledger
                .decisions
                .iter()
                .map(|(&(action, reason), &count)| (action.into(), reason.into(), count))
                .collect(),
            reclaimed: ledger
                .reclaimed
                .iter()
                .map(|(&action, &(bytes, cpu))| (action.into(), bytes, cpu))
                .collect(),
        }
    }
}
