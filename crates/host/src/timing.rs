//! The pace of the service's loop.

use std::time::Duration;

/// The longest time between two steps.
pub(crate) const TICK: Duration = Duration::from_secs(1);
/// The time between two steps while the guests keep going over the budget.
pub(crate) const FAST_TICK: Duration = Duration::from_millis(100);
/// The shortest time between two steps, when the end of an order brings the next one forward.
pub(crate) const MIN_TICK: Duration = Duration::from_millis(20);
