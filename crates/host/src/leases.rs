//! Takes, renews and gives up the leases that the service's loop requests for one guest.
//!
//! This runs concurrently with the guest's polls. A poll waits for page table walks and for swap,
//! so it is slowest just when the guest most needs its `memory.low` renewed.

use std::time::Duration;

use ebb_api::{ClientError, Lease, Name};
use ebb_reclaim::LEASE_TIME;
use strum::VariantArray;
use tokio::sync::watch::Receiver;
use tokio::time::{Instant, timeout_at};

use crate::gaps::{Gap, GapWarnings};
use crate::{Setting, Vmm};

/// The leases that a guest's VMM is to hold. The default is to hold none. Amounts are in bytes.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct RequestedLeases {
    /// The balloon's target, or 0 for no lease.
    pub balloon: u64,
    /// The cgroup's `memory.low`, or 0 for no lease.
    pub memory_low: u64,
    /// The cgroup's `memory.high`.
    pub memory_high: Option<u64>,
    /// The most that the VMM may fetch from swap ahead of the guest's faults.
    pub fetch_limit: Option<u64>,
    /// The VMM's `oom_score_adj`.
    pub oom_score: Option<u16>,
    /// Whether the guest's writes are to displace its page cache.
    pub drops_behind: bool,
    /// Whether the guest is at work, which shortens the leases on its balloon and on fetching.
    pub is_at_work: bool,
}

/// The value of one lease, and how long it lasts without a renewal.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Terms {
    value: u64,
    ttl: Duration,
}

/// A lease that has been sent to the VMM. One whose request failed counts too, because the request
/// may still have had its effect.
#[derive(Clone, Copy)]
struct Sent {
    terms: Terms,
    renew_at: Instant,
}

impl RequestedLeases {
    /// Returns the lease on one setting, if there is to be one. Each renewal wakes the VMM, so a
    /// lease is short only if the guest or its neighbours would suffer from a stale value.
    fn terms(&self, setting: Setting) -> Option<Terms> {
        let long = Duration::from_millis(Lease::MAX_TTL_MS);
        let short_if_at_work = if self.is_at_work { LEASE_TIME } else { long };
        let unless_zero = |bytes: u64| (bytes > 0).then_some(bytes);
        let (value, ttl) = match setting {
            Setting::Balloon => (unless_zero(self.balloon)?, short_if_at_work),
            Setting::Protection => (unless_zero(self.memory_low)?, LEASE_TIME),
            Setting::MemoryHigh => (self.memory_high?, LEASE_TIME),
            // The VMM counts the limit down as it fetches, and each renewal resets it.
            Setting::Fetch => match self.fetch_limit? {
                0 => (0, long),
                bytes => (bytes, short_if_at_work),
            },
            Setting::OomScore => (self.oom_score?.into(), long),
            Setting::DropBehind => (self.drops_behind.then_some(1)?, long),
        };
        Some(Terms { value, ttl })
    }
}

/// Keeps the VMM's leases as `requests` has them. Once the sender of `requests` has been dropped,
/// this gives every lease up and returns.
///
/// `on_protected` is called with the `memory.low` that the VMM has accepted, or with 0 for none.
pub(crate) async fn renew(
    name: &Name,
    vmm: &dyn Vmm,
    mut requests: Receiver<RequestedLeases>,
    warnings: &GapWarnings,
    on_protected: impl Fn(u64),
) {
    let mut sent = [None::<Sent>; Setting::VARIANTS.len()];
    let mut is_open = true;
    while is_open {
        is_open = match sent.iter().flatten().map(|sent| sent.renew_at).min() {
            Some(due) => timeout_at(due, requests.changed()).await.unwrap_or(Ok(())).is_ok(),
            None => requests.changed().await.is_ok(),
        };
        let requested =
            if is_open { *requests.borrow_and_update() } else { RequestedLeases::default() };
        for (&setting, sent) in Setting::VARIANTS.iter().zip(&mut sent) {
            let terms = requested.terms(setting);
            let is_unchanged = terms == sent.map(|sent| sent.terms);
            if is_unchanged && sent.is_none_or(|sent| Instant::now() < sent.renew_at) {
                continue;
            }
            *sent = terms.map(|terms| Sent { terms, renew_at: Instant::now() + terms.ttl / 3 });
            let value = terms.map(|terms| terms.value);
            let ttl = terms.map_or(Duration::ZERO, |terms| terms.ttl);
            let outcome = vmm.lease(setting, value, ttl).await;
            if setting == Setting::Protection {
                on_protected(value.filter(|_| outcome.is_ok()).unwrap_or(0));
            }
            let Err(error) = outcome else { continue };
            tracing::debug!("{error}");
            if matches!(error, ClientError::Refused(..))
                && let Some(gap) = gap_if_refused(setting, vmm)
                && !vmm.is_withdrawn()
            {
                warnings.warn_once(gap, Some(name));
            }
        }
    }
}

/// What the operator is warned of when a VMM refuses a lease on this setting.
fn gap_if_refused(setting: Setting, vmm: &dyn Vmm) -> Option<Gap> {
    match setting {
        Setting::Protection if vmm.kind().is_some() => Some(Gap::ManagedProtection),
        Setting::Protection => Some(Gap::Protection),
        Setting::OomScore => Some(Gap::OomScore),
        Setting::MemoryHigh => Some(Gap::Limit),
        Setting::Balloon | Setting::Fetch | Setting::DropBehind => None,
    }
}
