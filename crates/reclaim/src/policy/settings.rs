//! The flags of `ebb host` that the policy reads.

use std::time::Duration;

/// The operator's choices.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// A guest that has been idle for this long gives up all that it can, even if the host has no
    /// need.
    pub reclaim_idle: Option<Duration>,
    /// Whether orders are only logged. The policy then gets no outcome for them.
    pub is_dry_run: bool,
}
