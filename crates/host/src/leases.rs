//! Keeps one guest's leases as the policy wants them.
//!
//! This runs apart from the guest's polls. Those wait for page table walks and for swap, so they are slowest just
//! when the guest most needs its protection.

use std::time::Duration;

use ebb_api::{ClientError, Lease, Name};
use ebb_reclaim::{LEASE_TIME, Leases};
use strum::VariantArray;
use tokio::sync::watch::Receiver;
use tokio::time::{Instant, timeout_at};

use crate::shared::Shared;
use crate::{Gap, Setting, Vmm};

/// A guest's leases, and whether it is at work. The limit on growth has become the size that it may grow to.
pub(crate) type Wanted = (Leases, bool);

/// A setting's value and the time of its lease. Each renewal wakes the VMM, so only what a guest or its neighbours
/// could feel gets a short one.
fn lease_of(setting: Setting, (leases, is_at_work): Wanted) -> Option<(u64, Duration)> {
    let long = Duration::from_millis(Lease::MAX_TTL_MS);
    let time = if is_at_work { LEASE_TIME } else { long };
    match setting {
        Setting::Balloon => (leases.balloon > 0).then_some((leases.balloon, time)),
        Setting::Protection => (leases.protection > 0).then_some((leases.protection, LEASE_TIME)),
        Setting::Growth => leases.growth.map(|bytes| (bytes, LEASE_TIME)),
        // The VMM counts this down as it fetches, and a renewal fills it up again.
        Setting::Fetch => leases.fetch.map(|bytes| (bytes, if bytes > 0 { time } else { long })),
        Setting::OomScore => leases.oom_score.map(|score| (score.into(), long)),
    }
}

/// Returns when the sender of `wanted` has been dropped, and the leases have been given up.
pub(crate) async fn renew(
    shared: &Shared,
    name: &Name,
    vmm: &dyn Vmm,
    mut wanted: Receiver<Wanted>,
) {
    // For each setting, what was last asked for, and when to renew that. A request that fails may still have had effect.
    let mut held = [None::<((u64, Duration), Instant)>; Setting::VARIANTS.len()];
    let mut is_open = true;
    while is_open {
        is_open = match held.iter().flatten().map(|&(_, due)| due).min() {
            Some(due) => !matches!(timeout_at(due, wanted.changed()).await, Ok(Err(_))),
            None => wanted.changed().await.is_ok(),
        };
        let all = if is_open { *wanted.borrow_and_update() } else { Wanted::default() };
        for (&setting, held) in Setting::VARIANTS.iter().zip(&mut held) {
            let lease = lease_of(setting, all);
            if lease == held.map(|(lease, _)| lease)
                && held.is_none_or(|(_, due)| Instant::now() < due)
            {
                continue;
            }
            *held = lease.map(|(value, time)| ((value, time), Instant::now() + time / 3));
            let (value, time) = lease.unzip();
            let outcome = vmm.lease(setting, value, time.unwrap_or_default()).await;
            if setting == Setting::Protection {
                let protected = value.filter(|_| outcome.is_ok()).unwrap_or(0);
                shared.with_guest(name, |guest| guest.protected = protected);
            }
            let Err(error) = outcome else { continue };
            tracing::debug!("{error}");
            let gap = match setting {
                Setting::Protection if vmm.kind().is_some() => Gap::ManagedProtection,
                Setting::Protection => Gap::Protection,
                Setting::OomScore => Gap::OomScore,
                Setting::Growth => Gap::Limit,
                Setting::Balloon | Setting::Fetch => continue,
            };
            if matches!(error, ClientError::Refused(..)) && !vmm.is_withdrawn() {
                shared.notices.warn_once(gap, Some(name));
            }
        }
    }
}
