//! Carrying a plan out. A request that fails is made again with the next plan.

use std::time::Duration;

use ebb_api::{ClientError, Holder, Lease};
use ebb_cgroup::Swapping;
use ebb_reclaim::{Action, LEASE_TIME, Plan};
use tokio::time::{Instant, sleep_until};

use crate::notices::Gap;
use crate::watcher::Watcher;

/// How often a guest at its ceiling is brought back under it.
const CEILING_PERIOD: Duration = Duration::from_millis(100);
/// The most that is reclaimed at once, so that the guest and the swap are looked at again soon.
const MOST_AT_ONCE: u64 = 256 << 20;

/// What the monitor has been asked to hold.
#[derive(Default)]
pub(crate) struct Leases {
    balloon: u64,
    protection: u64,
}

fn lease(bytes: u64) -> Lease {
    Lease { bytes, ttl_ms: LEASE_TIME.as_secs() * 1000 }
}

impl Watcher {
    pub async fn carry_out(&mut self, plan: &Plan) {
        // Asking a monitor that has just failed to answer would only hold the rest up.
        if self.record(|record| record.is_up) {
            self.hold_leases(plan).await;
            if plan.drop_lazy {
                self.report(self.client.drop_lazy().await);
            }
        }
        self.reclaim(plan.offload).await;
    }

    pub async fn hold_leases(&mut self, plan: &Plan) {
        if plan.balloon > 0 {
            self.leases.balloon = plan.balloon;
            self.report(self.client.lease(Holder::Policy, lease(plan.balloon)).await);
        } else if self.leases.balloon > 0 && self.report(self.client.release(Holder::Policy).await)
        {
            self.leases.balloon = 0;
        }

        let protect = if self.cgroup.is_some() { plan.protect } else { 0 };
        if protect > 0 || self.leases.protection > 0 {
            match self.client.protect(lease(protect)).await {
                Ok(()) => self.leases.protection = protect,
                Err(ClientError::Refused(..)) => self.notice(Gap::Protection),
                Err(error) => tracing::debug!("{error}"),
            }
            self.record(|record| record.protected = self.leases.protection);
        }
    }

    /// Returns whether the request succeeded.
    fn report(&self, outcome: Result<(), ClientError>) -> bool {
        outcome.inspect_err(|error| tracing::debug!("{error}")).is_ok()
    }

    /// Waits until `deadline`. No limit is set in the kernel, so none can be left behind.
    pub async fn keep_under(&self, ceiling: Option<u64>, deadline: Instant) {
        if let Some(ceiling) = ceiling.filter(|_| !self.service.options.is_dry_run) {
            loop {
                let (started, held) =
                    (Instant::now(), self.process.usage().map_or(0, |usage| usage.held));
                self.reclaim(held.saturating_sub(ceiling)).await;
                if Instant::now().max(started + CEILING_PERIOD) >= deadline {
                    break;
                }
                sleep_until(started + CEILING_PERIOD).await;
            }
        }
        sleep_until(deadline).await;
    }

    async fn reclaim(&self, bytes: u64) {
        let Some(cgroup) = self.cgroup.clone().filter(|_| bytes > 0) else { return };
        let bytes = bytes.min(MOST_AT_ONCE).min(crate::swap().room());
        let reclaim = move || {
            let charge = || cgroup.amount("memory.current").unwrap_or(0);
            let before = charge();
            // What the guest faults in meanwhile hides a part of what was freed.
            let has_found_all = cgroup.reclaim(bytes, Swapping::Allowed)?;
            std::io::Result::Ok(before.saturating_sub(charge()).max(if has_found_all {
                bytes
            } else {
                0
            }))
        };
        match tokio::task::spawn_blocking(reclaim).await {
            Ok(Ok(freed)) => self.record(|record| record.add_reclaimed(Action::Offload, freed)),
            Ok(Err(error)) => tracing::debug!("{}: cannot reclaim: {error}", self.client.name()),
            Err(_) => {}
        }
    }
}
