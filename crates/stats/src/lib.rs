//! The memory statistics that a guest gives through its balloon. The device, the API, the policy
//! and the metrics all use this one type.

#![forbid(unsafe_code)]

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{FromRepr, IntoStaticStr, VariantArray};

/// A statistic, numbered as in the virtio specification. It converts to its name in Firecracker's
/// API.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromRepr, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
#[repr(u16)]
#[expect(missing_docs, reason = "the virtio specification defines each")]
pub enum Tag {
    SwapIn,
    SwapOut,
    MajorFaults,
    MinorFaults,
    FreeMemory,
    TotalMemory,
    AvailableMemory,
    DiskCaches,
    HugetlbAllocations,
    HugetlbFailures,
    #[strum(serialize = "oom_kill")]
    OomKills,
    #[strum(serialize = "alloc_stall")]
    AllocationStalls,
    AsyncScan,
    DirectScan,
    AsyncReclaim,
    DirectReclaim,
}

/// One set of statistics. The guest controls every field but the age, and `None` is a figure that
/// it left out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuestStats {
    /// How long ago the guest gave these statistics.
    pub age_ms: u64,
    /// Unused memory.
    pub free_bytes: Option<u64>,
    /// Memory that the guest could use without swapping.
    pub available_bytes: Option<u64>,
    /// Page cache, including tmpfs and locked pages.
    pub cache_bytes: Option<u64>,
    /// The total written to the guest's own swap.
    pub swap_out_bytes: Option<u64>,
    /// Processes that the guest's OOM killer has ended.
    pub oom_kills: Option<u64>,
    /// The figures that only Firecracker's route shows, by tag. Use [`Self::get`].
    #[serde(skip)]
    pub others: [Option<u64>; Tag::VARIANTS.len()],
}

impl GuestStats {
    /// How long ago the guest gave these statistics.
    pub fn age(&self) -> Duration {
        Duration::from_millis(self.age_ms)
    }

    /// The same figures, with `time` added to their age.
    pub fn aged(self, time: Duration) -> Self {
        Self {
            age_ms: self.age_ms.saturating_add(time.as_millis().try_into().unwrap_or(u64::MAX)),
            ..self
        }
    }

    /// A figure by its tag.
    pub fn get(mut self, tag: Tag) -> Option<u64> {
        *self.figure(tag)
    }

    /// Sets a figure by its tag.
    pub fn set(&mut self, tag: Tag, value: u64) {
        *self.figure(tag) = Some(value);
    }

    fn figure(&mut self, tag: Tag) -> &mut Option<u64> {
        match tag {
            Tag::FreeMemory => &mut self.free_bytes,
            Tag::AvailableMemory => &mut self.available_bytes,
            Tag::DiskCaches => &mut self.cache_bytes,
            Tag::SwapOut => &mut self.swap_out_bytes,
            Tag::OomKills => &mut self.oom_kills,
            _ => &mut self.others[tag as usize],
        }
    }
}
