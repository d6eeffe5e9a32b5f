//! The measured CPU cost of each action.

use strum::EnumCount;

use crate::Action;
use crate::tuning::*;

/// For each action, the CPU seconds that it has taken for each byte that it processed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Costs([Option<f64>; Action::COUNT]);

impl Costs {
    pub fn measured(&self, action: Action) -> Option<f64> {
        self.0[action as usize]
    }

    /// The action's measured cost, or else that of an action which does mostly the same work.
    pub fn measured_or_similar(&self, action: Action) -> Option<f64> {
        self.measured(action).or(match action {
            Action::Offload => self.measured(Action::Park),
            Action::Park => self.measured(Action::Offload),
            Action::Trim => self.measured(Action::TrimFree),
            _ => None,
        })
    }

    /// The best estimate of the action's cost, which is a fixed guess until something is measured.
    pub fn estimate(&self, action: Action) -> f64 {
        let guess = if action.uses_swap() { FIRST_SWAP_COST } else { FIRST_DROP_COST };
        self.measured_or_similar(action).unwrap_or(guess)
    }

    /// Adds a measurement. Taking the geometric mean with the previous cost keeps one unusual
    /// order, or one slow guest, from moving the cost far.
    pub fn record(&mut self, action: Action, cost: f64) {
        let known = &mut self.0[action as usize];
        *known = Some(known.map_or(cost, |known| (known * cost).sqrt()));
    }
}
