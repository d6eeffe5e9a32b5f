//! What trims, parks and wakes need of another VMM. The service does here what ebb's VMM does for its own guest.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use ebb_api::PagingStatus;
use ebb_api::firecracker::State;
use ebb_reclaim::mechanisms::{Controls, Holder, Leased, Mover, Refusal};
use ebb_reclaim::{Balloon, Reason};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::guest::ManagedGuest;
use crate::linux::{process_cpu, timed};

/// Each look at the balloon is a request to the VMM.
const POLL_PERIOD: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Paging {
    mover: Mover,
    /// The address at which the last page-out stopped.
    hand: Mutex<u64>,
    paged_out: AtomicU64,
    fetched: AtomicU64,
    pub fetch_limit: Mutex<Leased<u64>>,
}

impl Paging {
    pub fn status(&self) -> PagingStatus {
        PagingStatus {
            busy: self.mover.is_busy(),
            paged_out_bytes: self.paged_out.load(Relaxed),
            fetched_bytes: self.fetched.load(Relaxed),
            woken_ms_ago: self.mover.woken_ago().and_then(|age| age.as_millis().try_into().ok()),
        }
    }
}

/// Runs `work` on a thread that may block, and returns the CPU time that it took. The function that `work` is given
/// says whether anyone still waits for it.
async fn while_awaited(
    work: impl FnOnce(&dyn Fn() -> bool) -> anyhow::Result<()> + Send + 'static,
) -> Result<Duration, Refusal> {
    let (sender, receiver) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let (outcome, cpu) = timed(|| work(&|| !sender.is_closed()));
        sender.send(outcome.map(|()| cpu).map_err(|error| format!("{error:#}")))
    });
    receiver.await.map_err(|error| error.to_string())?
}

#[async_trait]
impl Controls for ManagedGuest {
    fn mover(&self) -> &Mover {
        &self.paging.mover
    }

    fn poll_period(&self) -> Duration {
        POLL_PERIOD
    }

    async fn check(&self) -> Result<(), Refusal> {
        self.require_allowed().map_err(|error| error.to_string())?;
        let status = self.status().await.map_err(|error| format!("{error:#}"))?;
        if status.state != State::Running {
            return Err("the guest is paused; resume it first".into());
        }
        status.obstacle().map_or(Ok(()), |reason| Err(reason.to_string()))
    }

    async fn residency(&self) -> Option<(u64, u64)> {
        self.process.figures().map(|figures| (figures.resident, figures.swapped))
    }

    async fn balloon(&self) -> Result<Balloon, Reason> {
        self.status().await.map_err(|_| Reason::Unresponsive)?.trimmable_balloon()
    }

    async fn balloon_excess(&self) -> u64 {
        // The service marks its targets by up to 2 MiB.
        let excess = |status: ebb_api::Status| {
            status.balloon.actual_bytes.saturating_sub(status.balloon.target_bytes)
        };
        self.status().await.map_or(0, excess) >> 21 << 21
    }

    fn lease(&self, holder: Holder, bytes: u64, time: Duration) {
        let mut wishes = self.wishes.lock();
        let before = wishes.balloon();
        wishes.leases.set(holder, bytes, time);
        if wishes.balloon() != before {
            self.wishes_changed.notify_one();
        }
    }

    fn cpu_time(&self) -> Duration {
        process_cpu(self.process.pid).unwrap_or_default()
    }

    fn idle_time(&self) -> Duration {
        self.activity.idle_time(&self.process, None)
    }

    async fn trim_by_init(&self) -> Option<Result<(), Refusal>> {
        None
    }

    async fn page_out(&self, bytes: u64) -> Result<Duration, Refusal> {
        let process = Arc::clone(&self.process);
        let paging = Arc::clone(&self.paging);
        while_awaited(move |is_awaited| {
            let before = process.held().unwrap_or(0);
            let moved = || before.saturating_sub(process.held().unwrap_or(0));
            process.drop_disk_cache();
            let goes_on = || is_awaited() && moved() < bytes && crate::swap().obstacle().is_none();
            let outcome = process.guest_ram()?.page_out(&mut paging.hand.lock(), goes_on);
            paging.paged_out.fetch_add(moved(), Relaxed);
            outcome
        })
        .await
    }

    async fn fetch(&self) -> Result<(), Refusal> {
        let process = Arc::clone(&self.process);
        let paging = Arc::clone(&self.paging);
        let fetch = move |_: &dyn Fn() -> bool| {
            let swapped = || process.figures().map_or(0, |figures| figures.swapped);
            let before = swapped();
            let limit = paging.fetch_limit.lock().get();
            let fetched = || before.saturating_sub(swapped());
            if before > 0 {
                process.guest_ram()?.page_in(|| limit.is_none_or(|limit| fetched() < limit))?;
                paging.fetched.fetch_add(fetched(), Relaxed);
            }
            Ok(())
        };
        while_awaited(fetch).await.map(drop)
    }

    fn swap_obstacle(&self) -> Option<String> {
        (crate::swap().total == 0).then(|| Reason::NoSwap.to_string())
    }
}
