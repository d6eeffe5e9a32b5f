//! Carrying a plan out. A request that fails is made again with the next plan.

use std::time::Duration;

use ebb_api::{ClientError, Holder, Lease};
use ebb_reclaim::{Action, LEASE_TIME, Plan};
use tokio::time::{Instant, sleep_until};

use crate::watcher::Watcher;

/// How often a guest at its ceiling is brought back under it.
const CEILING_PERIOD: Duration = Duration::from_millis(100);
/// The most that is reclaimed at once, so that the guest and the swap are looked at again soon.
const MOST_AT_ONCE: u64 = 64 << 20;

pub(crate) fn lease(bytes: u64) -> Lease {
    Lease { bytes, ttl_ms: LEASE_TIME.as_secs() * 1000 }
}

impl Watcher {
    pub async fn carry_out(&mut self, plan: &Plan) {
        let protect = if self.cgroup.is_some() { plan.protect } else { 0 };
        self.protection.send_if_modified(|wanted| std::mem::replace(wanted, protect) != protect);
        // Asking a monitor that has just failed to answer would only hold the rest up.
        if self.record(|record| record.is_up) {
            self.hold_balloon(plan.balloon).await;
            if plan.drop_lazy {
                self.report(self.client.drop_lazy().await);
            }
        }
        self.reclaim(plan.offload).await;
    }

    pub async fn hold_balloon(&mut self, bytes: u64) {
        if bytes > 0 {
            self.holds_balloon = true;
            self.report(self.client.lease(Holder::Policy, lease(bytes)).await);
        } else if self.holds_balloon {
            self.holds_balloon = !self.report(self.client.release(Holder::Policy).await);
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
                // The monitor may be dropping its lazy memory at this moment.
                self.reclaim(held.saturating_sub(ceiling + self.last.0.lazy)).await;
                let is_far_over = held > ceiling + self.last.0.lazy + 2 * MOST_AT_ONCE;
                let next = started + if is_far_over { CEILING_PERIOD / 10 } else { CEILING_PERIOD };
                if Instant::now().max(next) >= deadline {
                    break;
                }
                sleep_until(next).await;
            }
        }
        sleep_until(deadline).await;
    }

    async fn reclaim(&self, bytes: u64) {
        let Some(cgroup) = self.cgroup.clone().filter(|_| bytes > 0) else { return };
        let bytes = bytes.min(MOST_AT_ONCE).min(crate::swap().room());
        let swapping = self.swapping;
        let reclaim = move || {
            let charge = || cgroup.amount("memory.current").unwrap_or(0);
            let before = charge();
            // What the guest faults in meanwhile hides a part of what was freed.
            let has_found_all = cgroup.reclaim(bytes, swapping)?;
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
