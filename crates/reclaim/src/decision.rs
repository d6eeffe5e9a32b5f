//! The policy's output for a guest: its decisions and its leases.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{EnumCount, EnumMessage, IntoStaticStr, VariantArray};

/// One decision of the policy, for the log and the metrics.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decision {
    /// What is done.
    pub action: Action,
    /// Why it is done.
    pub reason: Reason,
    /// What an order aims to free. For a release, what the balloon held or the trim has freed. For
    /// any other decision, what the guest holds.
    pub bytes: u64,
    /// For an offer that is taken, its price in seconds for each byte.
    pub price: Option<f64>,
}

/// The settings that one guest should have until the policy's next step. Each is a lease, which the
/// guest's VMM ends unless the service renews it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Leases {
    /// What a trim has left in the guest's balloon.
    pub balloon: u64,
    /// The guest's `memory.low`, which steers the kernel's own reclaim towards other guests.
    pub protection: u64,
    /// How much the guest may grow before its `memory.high` makes it reclaim from itself, or `None`
    /// for no limit.
    pub growth: Option<u64>,
    /// The most that the VMM may fetch from swap ahead of the guest's faults, or `None` for no
    /// limit.
    pub fetch: Option<u64>,
    /// The VMM's `oom_score_adj`, or `None` to leave that alone.
    pub oom_score: Option<u16>,
    /// Whether what the guest writes is to displace its page cache, instead of growing it.
    pub drops_behind: bool,
}

/// What the policy can do. It converts to its label in metrics, and displays as a part of a
/// sentence.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    IntoStaticStr,
    EnumCount,
    EnumMessage,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Action {
    #[strum(message = "drop lazily freed memory")]
    DropLazy,
    #[strum(message = "drop the host's page cache")]
    DropCache,
    #[strum(message = "take unreported free memory")]
    TrimFree,
    #[strum(message = "have the guest drop its page cache")]
    TrimByInit,
    #[strum(message = "inflate the balloon")]
    Trim,
    #[strum(message = "page out to swap")]
    Park,
    #[strum(message = "offload to swap")]
    Offload,
    #[strum(message = "release the balloon")]
    Release,
    #[strum(message = "back off and protect")]
    BackOff,
    #[strum(message = "go on protecting")]
    Protect,
    #[strum(message = "limit growth")]
    Limit,
    #[strum(message = "stop reclaiming")]
    Hold,
}

impl Action {
    /// Whether the guest does the work, with its balloon or its init.
    pub fn is_trim(self) -> bool {
        matches!(self, Self::TrimFree | Self::TrimByInit | Self::Trim)
    }

    pub(crate) fn uses_swap(self) -> bool {
        matches!(self, Self::Park | Self::Offload)
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_message().unwrap_or_default())
    }
}

/// Why an action is taken, or why an order has ended. It converts to its label in metrics, and
/// displays as a part of a sentence.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    IntoStaticStr,
    EnumMessage,
    VariantArray,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Reason {
    #[strum(message = "the guest has been idle for the time of --reclaim-idle")]
    Idle,
    #[strum(message = "the host lacks headroom")]
    Headroom,
    #[strum(message = "the budget is tight")]
    Budget,
    #[strum(message = "there is no more to take")]
    Done,
    #[strum(message = "the host has room for the guest")]
    Fits,
    #[strum(message = "the guest is at work")]
    Busy,
    #[strum(message = "the guest has been woken")]
    Woken,
    #[strum(message = "the operator has set the balloon")]
    Operator,
    #[strum(message = "the guest is being migrated or saved")]
    Migrating,
    #[strum(message = "the guest's memory is locked, passed through or on hugetlb pages")]
    Pinned,
    #[strum(message = "the balloon lacks statistics or deflate-on-OOM")]
    NoBalloon,
    #[strum(message = "memory is coming back from swap")]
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
