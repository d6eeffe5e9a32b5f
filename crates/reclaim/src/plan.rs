//! What the policy asks for, and why.

use std::time::Duration;

/// What to do about one guest until the next look.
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
    /// Reclaim whatever it comes to hold above this.
    pub ceiling: Option<u64>,
    /// How soon to look again.
    pub next_look: Duration,
    /// What is new in this plan.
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
    /// What.
    pub action: Action,
    /// Why.
    pub reason: Reason,
    /// How much memory it concerns.
    pub bytes: u64,
}

macro_rules! labelled {
    ($(#[$doc:meta])* $name:ident { $($variant:ident = $label:literal, $meaning:literal;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $(#[doc = $meaning] $variant,)* }

        impl $name {
            /// Every one.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            /// Its label in metrics.
            pub fn label(self) -> &'static str {
                match self { $(Self::$variant => $label,)* }
            }

            /// What it means, as a part of a sentence.
            pub fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)* }
            }
        }
    };
}

labelled! {
    /// What the policy can do.
    Action {
        DropLazy = "drop_lazy", "drop lazily freed memory";
        Trim = "trim", "inflate the balloon";
        Release = "release", "release the balloon";
        Offload = "offload", "offload to swap";
        Slow = "slow", "slow down";
        BackOff = "back_off", "back off and protect";
        Protect = "protect", "go on protecting";
        Hold = "hold", "stop offloading";
    }
}

labelled! {
    /// Why it does so.
    Reason {
        Idle = "idle", "the memory is idle";
        Budget = "budget", "the budget is tight";
        Done = "done", "there is no more to take";
        Refaults = "refaults", "offloaded pages are coming back";
        Stall = "stall", "the guest stalls on memory";
        DiskReads = "disk_reads", "the guest is reading its files again";
        Distress = "distress", "the guest is short of memory";
        NoProgress = "no_progress", "the balloon has stopped moving";
        Unresponsive = "unresponsive", "the guest is paused or gives no statistics";
        Minimum = "minimum", "the guest is at its minimum";
        NoCgroup = "no_cgroup", "the guest has no cgroup that can be reclaimed from";
        SwapForbidden = "swap_forbidden", "a setting of the host keeps the guest out of swap";
        NoSwap = "no_swap", "the host has no swap";
        SwapFull = "swap_full", "the host's swap is nearly full";
        SwapSlow = "swap_slow", "the host's swap is slow";
    }
}
