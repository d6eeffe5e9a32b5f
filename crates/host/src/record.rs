//! What the service knows of one guest. The guest's task writes it, and scrapes read it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use ebb_api::{LastDecision, Name, Status, Watched};
use ebb_cgroup::Cgroup;
use ebb_metrics::PolicySample;
use ebb_reclaim::{Action, Claim, Decision, Reason};
use ebb_units::Size;

use crate::signals::{Process, Signals};

pub(crate) struct Record {
    pub process: Arc<Process>,
    /// Only one that it has to itself.
    pub cgroup: Option<Cgroup>,
    /// The monitor's last answer, and when it came.
    pub status: Option<(Status, Instant)>,
    pub is_up: bool,
    pub signals: Signals,
    /// [`Process::resident`] at the last look.
    pub resident: u64,
    pub refault_rate: u64,
    pub claim: Claim,
    pub working_set: u64,
    pub shortfall: u64,
    pub protected: u64,
    last_decision: Option<(Decision, Instant)>,
    decisions: BTreeMap<(Action, Reason), u64>,
    reclaimed: BTreeMap<Action, u64>,
}

impl Record {
    pub fn new(process: Arc<Process>) -> Self {
        // A counter that first appears at 1 has no rise for Prometheus to see.
        let back_offs = [Reason::Refaults, Reason::Stall, Reason::DiskReads, Reason::Distress];
        let troubles = back_offs.into_iter().map(|reason| (Action::BackOff, reason)).chain([
            (Action::Protect, Reason::Refaults),
            (Action::Protect, Reason::Stall),
            (Action::Release, Reason::NoProgress),
        ]);
        Self {
            process,
            cgroup: None,
            status: None,
            is_up: false,
            signals: Signals::default(),
            resident: 0,
            refault_rate: 0,
            claim: Claim::default(),
            working_set: 0,
            shortfall: 0,
            protected: 0,
            last_decision: None,
            decisions: troubles.map(|decision| (decision, 0)).collect(),
            reclaimed: [Action::DropLazy, Action::Trim, Action::Offload]
                .map(|action| (action, 0))
                .into(),
        }
    }

    /// Counts a decision and logs it. One that repeats the last is logged only for debugging.
    pub fn note(&mut self, name: &Name, decision: Decision, is_dry_run: bool) {
        let Decision { action, reason, bytes } = decision;
        *self.decisions.entry((action, reason)).or_default() += 1;
        let last = self.last_decision.replace((decision, Instant::now()));
        let would = if is_dry_run { "would " } else { "" };
        let line =
            format!("{name}: {would}{} ({}): {}", action.meaning(), Size(bytes), reason.meaning());
        let is_repeat =
            last.is_some_and(|(last, _)| (last.action, last.reason) == (action, reason));
        if is_repeat && action != Action::BackOff {
            tracing::debug!(action = %action.label(), reason = %reason.label(), "{line}");
        } else {
            tracing::info!(action = %action.label(), reason = %reason.label(), "{line}");
        }
    }

    pub fn add_reclaimed(&mut self, action: Action, bytes: u64) {
        *self.reclaimed.entry(action).or_default() += bytes;
    }

    pub fn offloaded(&self) -> u64 {
        self.reclaimed[&Action::Offload]
    }

    pub fn sample(&self, name: &Name, ceiling: Option<u64>) -> PolicySample {
        let (decisions, counts) = (self.decisions.iter(), self.signals.workingset);
        PolicySample {
            name: name.to_string(),
            is_up: self.is_up,
            workingset: counts.map(|counts| [counts.refaults, counts.activations, counts.restores]),
            stall: self.signals.stall,
            major_faults: self.signals.major_faults,
            working_set: self.working_set,
            ceiling,
            protected: self.protected,
            shortfall: self.shortfall,
            actions: decisions
                .map(|(&(action, reason), &count)| (action.label(), reason.label(), count))
                .collect(),
            reclaimed: self
                .reclaimed
                .iter()
                .map(|(action, &bytes)| (action.label(), bytes))
                .collect(),
        }
    }

    pub fn watched(&self, name: &Name, ceiling: Option<u64>) -> Watched {
        Watched {
            name: name.to_string(),
            working_set_bytes: self.working_set,
            ceiling_bytes: ceiling,
            refaults_per_second: self.refault_rate,
            habit: self.claim.habit.label().into(),
            decision: self.last_decision.map(|(decision, when)| LastDecision {
                action: decision.action.label().into(),
                reason: decision.reason.label().into(),
                age_seconds: when.elapsed().as_secs(),
            }),
        }
    }
}
