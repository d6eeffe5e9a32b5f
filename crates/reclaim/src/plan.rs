//! What the policy asks for, and why.

use std::fmt;
use std::time::Duration;

use strum::{EnumMessage, IntoStaticStr, VariantArray};

/// What to do about one guest until the next poll.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Drop its lazily freed memory.
    pub drop_lazy: bool,
    /// The lease on its balloon, or 0 for none.
    pub balloon: u64,
    /// The lease on its `memory.low`, or 0 for none.
    pub protect: u64,
    /// Reclaim this much from its cgroup, once.
    pub offload: u64,
    /// Reclaim whatever the guest holds above this, for as long as the plan stands.
    pub ceiling: Option<u64>,
    /// How soon to poll the guest again.
    pub next_poll: Duration,
    /// What is new in this plan, for the log and the metrics. The policy never reads this back.
    pub decisions: Vec<Decision>,
}

impl Plan {
    pub(crate) fn decide(&mut self, action: Action, reason: Reason, bytes: u64) {
        self.decisions.push(Decision { action, reason, bytes });
    }
}

/// One thing that was decided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decision {
    /// What is done.
    pub action: Action,
    /// Why it is done.
    pub reason: Reason,
    /// How much memory it concerns.
    pub bytes: u64,
}

/// What the policy can do. It converts to its label in metrics, and displays as a part of a sentence.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, EnumMessage, VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Action {
    #[strum(message = "drop lazily freed memory")]
    DropLazy,
    #[strum(message = "inflate the balloon")]
    Trim,
    #[strum(message = "release the balloon")]
    Release,
    #[strum(message = "offload to swap")]
    Offload,
    #[strum(message = "slow down")]
    Slow,
    #[strum(message = "back off and protect")]
    BackOff,
    #[strum(message = "go on protecting")]
    Protect,
    #[strum(message = "stop offloading")]
    Hold,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_message().unwrap_or_default())
    }
}

/// Why the policy does something. It converts to its label in metrics, and displays as a part of a sentence.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, IntoStaticStr, EnumMessage, VariantArray,
)]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Reason {
    #[strum(message = "the memory is idle")]
    Idle,
    #[strum(message = "the budget is tight")]
    Budget,
    #[strum(message = "there is no more to take")]
    Done,
    #[strum(message = "offloaded pages are coming back")]
    Refaults,
    #[strum(message = "the guest stalls on memory")]
    Stall,
    #[strum(message = "the guest is reading its files again")]
    DiskReads,
    #[strum(message = "the guest is short of memory")]
    Distress,
    #[strum(message = "the balloon has stopped moving")]
    NoProgress,
    #[strum(message = "the guest is paused or gives no statistics")]
    Unresponsive,
    #[strum(message = "the guest is at its minimum")]
    Minimum,
    #[strum(message = "the guest has no cgroup that can be reclaimed from")]
    NoCgroup,
    #[strum(message = "a setting of the host keeps the guest out of swap")]
    SwapForbidden,
    #[strum(message = "the host has no swap")]
    NoSwap,
    #[strum(message = "the host's swap is nearly full")]
    SwapFull,
    #[strum(message = "the host's swap is slow")]
    SwapSlow,
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_message().unwrap_or_default())
    }
}
