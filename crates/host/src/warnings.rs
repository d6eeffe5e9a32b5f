//! Warns when the budget cannot be kept.

use std::time::Duration;

use ebb_reclaim::RESERVE_DIVISOR;
use ebb_units::Size;

use crate::shared::State;

/// Reclaim gets this long to bring the guests back within the budget.
const GRACE_PERIOD: Duration = Duration::from_secs(15);
const REPEAT_PERIOD: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(crate) struct BudgetWarnings {
    has_warned_of_minimums: bool,
    over_since: Option<Duration>,
    quiet_until: Duration,
}

impl BudgetWarnings {
    /// Logs the warnings that are due. `charged` is what the guests cost without page cache.
    pub fn check(&mut self, now: Duration, state: &State, charged: u64) {
        let capacity = state.capacity;
        let allowed = capacity.limited(capacity.allowed);
        let minimums = state.minimums();
        let had_warned = std::mem::replace(&mut self.has_warned_of_minimums, minimums > allowed);
        if minimums > allowed && !had_warned {
            tracing::warn!(
                "the budget of {} is below the guests' minimums of {}, and they keep those; raise --budget, or lower their --min-memory",
                Size(allowed),
                Size(minimums),
            );
        }

        // If a cgroup limit is below the budget, being over it is no cause for a warning. The
        // kernel enforces the limit by itself for as long as it can swap, and `charged` includes
        // zram, which does not count towards the limit.
        let is_over =
            capacity.limited(capacity.budget) == capacity.budget && charged > capacity.budget;
        self.over_since = is_over.then(|| self.over_since.unwrap_or(now));
        let need = state.policy.need();
        let is_tight = charged + need.capacity / RESERVE_DIVISOR > need.capacity;
        let problem = if is_tight && state.swap.obstacle().is_some() {
            "there is no usable swap, so the OOM killer may end a guest if they grow; add swap, or stop a guest"
        } else if self.over_since.is_some_and(|since| now >= since + GRACE_PERIOD)
            && !self.has_warned_of_minimums
        {
            "reclaim is not bringing that down; raise --budget or stop a guest, and see `ebb why`"
        } else {
            return;
        };
        if now >= self.quiet_until {
            self.quiet_until = now + REPEAT_PERIOD;
            let charged = Size(charged);
            let budget = Size(capacity.limited(capacity.budget));
            tracing::warn!(
                "the budget cannot be kept: the guests cost {charged} of {budget}, and {problem}"
            );
        }
    }
}
