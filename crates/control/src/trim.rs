//! The VMM's own trim of its guest: by ebb's init if the guest has that, and otherwise with the balloon.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use ebb_api::Holder;
use ebb_init::Request;
use ebb_reclaim::{LEASE_TIME, ManualStep, ManualTrim, Reason};
use tokio::time::{sleep, timeout};

use crate::Vm;
use crate::parking::POLL_PERIOD;

/// How often the guest is checked for a shortage during a long step of a trim.
const STEP_POLL_PERIOD: Duration = Duration::from_secs(1);
/// A guest can move its balloon as slowly as it likes, so that gets this long, and as long again for each 16 GiB.
const BALLOON_TIMEOUT: Duration = Duration::from_secs(60);
/// A balloon that has not shrunk for this long is not waited for.
const DEFLATE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long the init gets to write out and drop its cache.
const INIT_TIMEOUT: Duration = Duration::from_secs(30);
/// Linux reports a batch every 2 s, so it has finished once it has reported less than [`LEAST_REPORT`] in this time.
const REPORTING_PAUSE: Duration = Duration::from_secs(3);
const LEAST_REPORT: u64 = 1 << 20;
/// It takes 16 batches over its free lists. A guest that is working goes on after that.
const REPORTING_TIMEOUT: Duration = Duration::from_secs(40);

impl Vm {
    /// Returns what was left undone. If this is cancelled, the caller must give up the trim's lease.
    pub(crate) async fn trim_now(self: &Arc<Self>) -> Vec<String> {
        let (time, mut warnings) = (self.balloon_timeout(), Vec::new());
        if self.status().await.can_trim_itself() {
            match self.trim_by_init().await {
                Ok(()) => return warnings,
                Err(error) => warnings.push(format!("the balloon is used, because {error}")),
            }
        }
        match timeout(time, self.trim_by_balloon()).await {
            Ok(Reason::Done) => {}
            Ok(reason) => warnings.push(format!("the trim is incomplete, because {reason}")),
            Err(_) => warnings.push(format!("the trim is incomplete after {} s", time.as_secs())),
        }
        // Deflating touches the guest's record of each page, which would bring those straight back from swap.
        self.change(|settings| settings.targets.set_lease(Holder::Trim, None));
        self.wait_for_deflation().await;
        warnings
    }

    async fn trim_by_init(&self) -> anyhow::Result<()> {
        let reply = timeout(INIT_TIMEOUT, self.call_init(&Request::Trim)).await;
        // The guest reports single pages for as long as this is open.
        let _channel = reply.context("the guest's init has not answered")??;
        let (reported, started) = (|| self.machine.balloon.discards().reported(), Instant::now());
        let (mut counted, mut since) = (reported(), started);
        while since.elapsed() < REPORTING_PAUSE && started.elapsed() < REPORTING_TIMEOUT {
            sleep(REPORTING_PAUSE / 12).await;
            if reported() - counted >= LEAST_REPORT {
                (counted, since) = (reported(), Instant::now());
            }
        }
        self.machine.balloon.drop_lazy();
        Ok(())
    }

    fn balloon_timeout(&self) -> Duration {
        BALLOON_TIMEOUT
            * u32::try_from(1 + (self.config.machine.memory.size >> 34)).unwrap_or(u32::MAX)
    }

    async fn trim_by_balloon(self: &Arc<Self>) -> Reason {
        let (mut trim, started) = (ManualTrim::default(), Instant::now());
        loop {
            let status = self.status().await;
            match trim.step(started.elapsed(), &status.for_manual_trim()) {
                ManualStep::Release(reason) => return reason,
                ManualStep::Hold { lease, .. } => {
                    let lease = Some((lease, Instant::now() + LEASE_TIME));
                    self.change(|settings| settings.targets.set_lease(Holder::Trim, lease));
                }
            }
            // A status takes CPU time that the guest could use, and says little until the step is done.
            let (balloon, due) = (&self.machine.balloon, Instant::now() + STEP_POLL_PERIOD);
            sleep(POLL_PERIOD).await;
            while balloon.actual() < balloon.target() && Instant::now() < due {
                sleep(POLL_PERIOD).await;
            }
        }
    }

    pub(crate) async fn wait_for_deflation(&self) {
        let balloon = &self.machine.balloon;
        let (mut least, mut since) = (balloon.actual(), Instant::now());
        let deadline = since + self.balloon_timeout();
        while balloon.actual() > balloon.target()
            && Instant::now() < deadline.min(since + DEFLATE_TIMEOUT)
        {
            sleep(POLL_PERIOD).await;
            if balloon.actual() + ebb_memory::BLOCK_SIZE <= least {
                (least, since) = (balloon.actual(), Instant::now());
            }
        }
    }
}
