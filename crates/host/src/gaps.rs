//! The features and permissions that the service may have to do without, each with its effect and
//! its remedy.

use std::collections::BTreeSet;

use parking_lot::Mutex;

/// Something that the host or a guest lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Gap {
    /// The host has no cgroup v2 with a memory controller.
    CgroupV2,
    /// The kernel has no `memory.reclaim`.
    MemoryReclaim,
    /// The host has no swap.
    Swap,
    /// The host's kernel does not measure stalls.
    Psi,
    /// `memory.reclaim` takes no swappiness.
    ReclaimSwappiness,
    /// MGLRU leaves most refaults uncounted.
    RefaultCounts,
    /// The host's swappiness is 0, and cannot be overridden.
    Swappiness,
    /// A guest's cgroup may not use swap.
    SwapLimit,
    /// A guest's lazily freed memory cannot be dropped on request.
    LazyDrop,
    /// The service may not set the `memory.low` of the guests' parent cgroup.
    ParentProtection,
    /// A guest has no cgroup to itself.
    OwnCgroup,
    /// The service may not reclaim from a guest's cgroup.
    Reclaim,
    /// A guest's VMM may not set its own `memory.low`.
    Protection,
    /// A guest's VMM may not set its own `memory.high`.
    Limit,
    /// The service may not set the `memory.low` of another VMM's guest.
    ManagedProtection,
    /// A guest's balloon is not safe to trim with.
    Balloon,
    /// The service may not set a guest's `oom_score_adj`.
    OomScore,
}

impl Gap {
    /// What is missing, and what follows from that.
    pub fn effect(self) -> &'static str {
        match self {
            Self::CgroupV2 => {
                "there is no cgroup v2 memory controller, so nothing is offloaded or protected, and major faults stand in for refaults"
            }
            Self::MemoryReclaim => "there is no memory.reclaim, so cold memory is not offloaded",
            Self::Swap => "there is no swap, so cold memory is not offloaded",
            Self::Psi => "there is no PSI, so stalls are only estimated from faults",
            Self::ReclaimSwappiness => {
                "before Linux 6.11, on a host with swap, lazily freed memory cannot be dropped on request, and comes back only by a trim or an offload"
            }
            Self::RefaultCounts => {
                "this kernel's MGLRU counts only recent refaults, so major faults stand in for the others"
            }
            Self::Swappiness => {
                "vm.swappiness is 0, which ebb cannot override before Linux 6.11, so cold memory is not offloaded"
            }
            Self::SwapLimit => "a guest whose cgroup has a memory.swap.max of 0 is not offloaded",
            Self::LazyDrop => {
                "a guest's lazily freed memory cannot be dropped without swapping, so it counts as in use"
            }
            Self::ParentProtection => {
                "the memory.low of --parent-cgroup cannot be written, so guests are not protected from the whole host's reclaim"
            }
            Self::OwnCgroup => "a guest without a cgroup of its own is not offloaded or protected",
            Self::Reclaim => "memory.reclaim cannot be written, so cold memory is not offloaded",
            Self::Protection => {
                "a VMM cannot write its memory.low, so its guest is not protected from the kernel's reclaim"
            }
            Self::Limit => {
                "a VMM cannot write its memory.high, so its guest can stay over the budget"
            }
            Self::ManagedProtection => {
                "memory.low cannot be written, so a managed guest is not protected from the kernel's reclaim"
            }
            Self::Balloon => {
                "a guest whose balloon lacks statistics or deflate-on-OOM is not trimmed"
            }
            Self::OomScore => {
                "a guest's oom_score_adj cannot be written, so the OOM killer ignores its weight and minimum"
            }
        }
    }

    /// What the operator can do about it.
    pub fn remedy(self) -> &'static str {
        match self {
            Self::CgroupV2 => "boot the host with systemd.unified_cgroup_hierarchy=1",
            Self::MemoryReclaim => "use Linux 5.19 or later",
            Self::Swap => "add zram or a swap file, with mkswap and swapon",
            Self::ReclaimSwappiness => {
                "use Linux 6.11 or later, or start guests with --advice dontneed"
            }
            Self::RefaultCounts => {
                "use Linux 6.12 or later, or echo n >/sys/kernel/mm/lru_gen/enabled"
            }
            Self::Swappiness => "sysctl vm.swappiness=1",
            Self::SwapLimit => {
                "raise memory.swap.max, or MemorySwapMax=, on its cgroup and those above"
            }
            Self::LazyDrop => {
                "give it a cgroup of its own on Linux 6.11 or later, or start it with --advice dontneed"
            }
            Self::ParentProtection => "give the service's user write access to that file",
            Self::Psi => "boot the host with psi=1",
            Self::OwnCgroup => {
                "give `ebb run` or the jailer a --cgroup, or see why in `ebb ls` as the guest's user"
            }
            Self::Protection | Self::Limit => "start guests with `ebb run --cgroup PARENT`",
            Self::Reclaim => {
                "use Linux 5.19 or later, and run `ebb host` as root or as the guests' user"
            }
            Self::ManagedProtection => "run `ebb host` as root",
            Self::OomScore => {
                "restart that guest under this ebb, or run `ebb host` as root if it has another VMM"
            }
            Self::Balloon => "turn both on in its config file",
        }
    }
}

/// Logs a warning about each gap, once.
#[derive(Default)]
pub(crate) struct GapWarnings(Mutex<BTreeSet<Gap>>);

impl GapWarnings {
    /// Logs a warning, unless this gap or one that implies it has been logged already.
    pub fn warn_once(&self, gap: Gap, guest: Option<&ebb_api::Name>) {
        let mut warned = self.0.lock();
        let is_implied = match gap {
            Gap::OwnCgroup | Gap::MemoryReclaim => warned.contains(&Gap::CgroupV2),
            Gap::LazyDrop => warned.contains(&Gap::ReclaimSwappiness),
            _ => false,
        };
        if !is_implied && warned.insert(gap) {
            let first = guest.map_or(String::new(), |name| format!(" (first seen with {name})"));
            tracing::warn!("{}{first}; {}", gap.effect(), gap.remedy());
        }
    }
}
