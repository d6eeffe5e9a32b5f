//! Moving a managed guest's memory to swap and back, which ebb's own VMM does for itself.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ebb_api::PagingStatus;
use ebb_reclaim::mechanisms::{Leased, Operations, Refusal};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::process::VmmProcess;
use crate::linux::{swap, timed};

/// The state of one guest's paging. Amounts are in bytes.
#[derive(Default)]
pub(super) struct Paging {
    pub operations: Operations,
    /// The address at which the last page-out stopped.
    cursor: Mutex<u64>,
    paged_out: AtomicU64,
    fetched: AtomicU64,
    /// The most that one fetch may read from swap.
    pub fetch_limit: Mutex<Leased<u64>>,
}

impl Paging {
    /// Moves up to `bytes` of the guest's RAM to swap, and returns the CPU time that this took.
    /// Dropping the future stops the work.
    pub async fn page_out(
        self: Arc<Self>,
        process: Arc<VmmProcess>,
        bytes: u64,
    ) -> Result<Duration, Refusal> {
        run_blocking(move |is_awaited| {
            let before = process.held().unwrap_or(0);
            let moved = || before.saturating_sub(process.held().unwrap_or(0));
            process.drop_disk_cache();
            let should_continue = || is_awaited() && moved() < bytes && swap().obstacle().is_none();
            let outcome = process.guest_ram()?.page_out(&mut self.cursor.lock(), should_continue);
            self.paged_out.fetch_add(moved(), Relaxed);
            outcome
        })
        .await
    }

    /// Reads the guest's RAM back from swap, up to the leased limit.
    pub async fn fetch(self: Arc<Self>, process: Arc<VmmProcess>) -> Result<(), Refusal> {
        let fetch = move |_: &dyn Fn() -> bool| {
            let swapped = || process.figures().map_or(0, |figures| figures.swapped);
            let before = swapped();
            let limit = self.fetch_limit.lock().get();
            let fetched = || before.saturating_sub(swapped());
            if before > 0 {
                process.guest_ram()?.page_in(|| limit.is_none_or(|limit| fetched() < limit))?;
                self.fetched.fetch_add(fetched(), Relaxed);
            }
            Ok(())
        };
        run_blocking(fetch).await.map(drop)
    }

    pub fn status(&self) -> PagingStatus {
        PagingStatus {
            busy: self.operations.is_busy(),
            paged_out_bytes: self.paged_out.load(Relaxed),
            fetched_bytes: self.fetched.load(Relaxed),
            woken_ms_ago: self
                .operations
                .woken_ago()
                .and_then(|age| age.as_millis().try_into().ok()),
        }
    }
}

/// Runs `work` on a thread that may block, and returns the CPU time that it took. `work` is given a
/// function that says whether the caller is still waiting, so that it can stop early.
async fn run_blocking(
    work: impl FnOnce(&dyn Fn() -> bool) -> anyhow::Result<()> + Send + 'static,
) -> Result<Duration, Refusal> {
    let (sender, receiver) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        let (outcome, cpu) = timed(|| work(&|| !sender.is_closed()));
        sender.send(outcome.map(|()| cpu).map_err(|error| format!("{error:#}")))
    });
    receiver.await.map_err(|error| error.to_string())?
}
