//! What the policy asks for, and why.

use std::fmt;
use std::time::Duration;

use strum::{EnumMessage, IntoStaticStr, VariantArray};

use crate::Evidence;

/// What to do about one guest until the next poll.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Drop its lazily freed memory.
    pub drop_lazy: bool,
    /// The lease on its balloon, or 0 for none.
    pub balloon: u64,
    /// Have its init trim it.
    pub trim_by_init: bool,
    /// The lease on its `memory.low`, or 0 for none.
    pub protect: u64,
    /// Reclaim this much from its cgroup, once.
    pub offload: u64,
    /// Have its VMM page all of it out.
    pub page_out: bool,
    /// Drop this much of the host's page cache from its cgroup, once.
    pub drop_cache: u64,
    /// What its VMM may fetch from swap, or `None` for no limit.
    pub fetch: Option<FetchLimit>,
    /// Reclaim whatever the guest holds above this, for as long as the plan stands.
    pub ceiling: Option<u64>,
    /// How soon to poll the guest again.
    pub next_poll: Duration,
    /// What is new in this plan, for the log and the metrics. The policy never reads this back.
    pub decisions: Vec<Decision>,
}

impl Plan {
    pub(crate) fn decide(&mut self, action: Action, reason: Reason, bytes: u64) {
        let amount = match (action, reason) {
            (Action::Offload, Reason::Budget)
            | (Action::DropLazy | Action::DropCache | Action::Park | Action::TrimByInit, _) => {
                Amount::Target
            }
            (Action::Trim | Action::Offload | Action::Slow, _) => Amount::Step,
            (Action::Release, _) => Amount::Total,
            (Action::BackOff | Action::Protect | Action::Hold | Action::SkipTrim, _) => {
                Amount::Held
            }
        };
        self.decisions.push(Decision { action, reason, bytes, amount, evidence: None });
    }

    /// For an action that is otherwise done all at once.
    pub(crate) fn decide_step(&mut self, action: Action, reason: Reason, bytes: u64) {
        self.decisions.push(Decision {
            action,
            reason,
            bytes,
            amount: Amount::Step,
            evidence: None,
        });
    }
}

/// A limit on what a VMM fetches from swap ahead of its guest's faults.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FetchLimit {
    /// The most to fetch.
    pub bytes: u64,
    /// Whether a burst of refaults starts a fetch. If not, only a wake does.
    pub on_refault: bool,
}

/// What the bytes of a [`Decision`] are. It converts to the words that logs use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Amount {
    /// What the action aims to free, in all.
    Target,
    /// One step of several.
    Step,
    /// All that the balloon was asked to hold.
    Total,
    /// All that the guest holds.
    #[strum(serialize = "total held")]
    Held,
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
    /// What that amount is.
    pub amount: Amount,
    /// The figure that led to it, unless the reason is a setting or a request.
    pub evidence: Option<Evidence>,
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
    #[strum(message = "have the guest drop its page cache")]
    TrimByInit,
    #[strum(message = "release the balloon")]
    Release,
    #[strum(message = "offload to swap")]
    Offload,
    #[strum(message = "page out to swap")]
    Park,
    #[strum(message = "drop the host's page cache")]
    DropCache,
    #[strum(message = "stop trimming")]
    SkipTrim,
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
    #[strum(message = "the guest fits in its share of the budget")]
    Fits,
    #[strum(message = "the guest is busy, and there is room for it")]
    Busy,
    #[strum(message = "the guest has been woken")]
    Woken,
    #[strum(message = "the operator has set the balloon")]
    Operator,
    #[strum(message = "the guest is being migrated or saved")]
    Migrating,
    #[strum(message = "the guest's memory is locked, passed through or on hugetlb pages")]
    Pinned,
    #[strum(message = "the host has filled in what the last trim returned")]
    Refilled,
    #[strum(message = "that would evict an image that other guests use")]
    SharedCache,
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
