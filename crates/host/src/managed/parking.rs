//! Parking and waking a guest of another VMM. The service does here what ebb's VMM does for its own guest.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, ensure};
use ebb_api::firecracker::State;
use ebb_api::{Holder, Moved, PagingStatus, Status};
use ebb_reclaim::{LEASE_TIME, ManualStep, ManualTrim, Reason};
use parking_lot::Mutex;
use strum::VariantArray;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep};

use super::guest::ManagedGuest;

const POLL_PERIOD: Duration = Duration::from_millis(250);
/// A guest can move its balloon as slowly as it likes, so that gets this long for each GiB or part of one.
const BALLOON_TIMEOUT: Duration = Duration::from_secs(120);
/// A balloon that has not shrunk for this long is not waited for.
const DEFLATE_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Parking {
    /// Held by the park, wake or page-out that is in progress.
    turn: Arc<Semaphore>,
    /// The wakes that have been asked for. Each interrupts the parks from before it.
    wakes: AtomicU64,
    woken_at: Mutex<Option<Instant>>,
    paged_out: AtomicU64,
    fetched: AtomicU64,
    /// What the budget has room for.
    fetch_limit: AtomicU64,
}

impl Default for Parking {
    fn default() -> Self {
        let (wakes, woken_at, paged_out, fetched) = Default::default();
        Self {
            turn: Arc::new(Semaphore::new(1)),
            wakes,
            woken_at,
            paged_out,
            fetched,
            fetch_limit: u64::MAX.into(),
        }
    }
}

impl Parking {
    pub fn status(&self) -> PagingStatus {
        PagingStatus {
            busy: self.turn.available_permits() == 0,
            paged_out_bytes: self.paged_out.load(Relaxed),
            fetched_bytes: self.fetched.load(Relaxed),
            woken_ms_ago: self
                .woken_at
                .lock()
                .and_then(|at| at.elapsed().as_millis().try_into().ok()),
        }
    }

    pub fn limit_fetching(&self, bytes: Option<u64>) {
        self.fetch_limit.store(bytes.unwrap_or(u64::MAX), Relaxed);
    }
}

impl ManagedGuest {
    /// Trims the guest if that is safe, and pages out what is left.
    pub async fn park(self: Arc<Self>) -> anyhow::Result<Moved> {
        let wakes = self.parking.wakes.load(Relaxed);
        self.move_memory(move |guest, status| async move {
            *guest.parking.woken_at.lock() = None;
            let trimmed = guest.trim(status, wakes).await;
            guest.lease(Holder::Trim, 0, Duration::ZERO)?;
            let mut warnings = Vec::from_iter(trimmed?);
            // Deflating touches the guest's record of each page, which would bring those straight back from swap.
            guest.wait_for_deflation().await?;
            guest.paging_out(wakes).await?;
            ensure!(guest.parking.wakes.load(Relaxed) == wakes, "a wake has interrupted the park");
            if crate::swap().total == 0 {
                warnings.push(format!("nothing is offloaded, because {}", Reason::NoSwap));
            }
            Ok(warnings)
        })
        .await
    }

    /// Ends any trim, and reads the guest's memory from swap.
    pub async fn wake(self: Arc<Self>) -> anyhow::Result<Moved> {
        self.parking.wakes.fetch_add(1, Relaxed);
        self.move_memory(|guest, status| async move {
            *guest.parking.woken_at.lock() = Some(Instant::now());
            Holder::VARIANTS
                .iter()
                .try_for_each(|&holder| guest.lease(holder, 0, Duration::ZERO))?;
            guest.wait_for_deflation().await?;
            let (swapped, process) =
                (status.swapped_bytes.unwrap_or(0), Arc::clone(&guest.process));
            if swapped > guest.parking.fetch_limit.load(Relaxed) {
                return Ok(vec![
                    "its memory stays in swap, because the budget has no room for it".into(),
                ]);
            }
            if swapped > 0 {
                tokio::task::spawn_blocking(move || process.guest_ram()?.page_in()).await??;
                let left = guest.process.figures().map_or(swapped, |figures| figures.swapped);
                guest.parking.fetched.fetch_add(swapped.saturating_sub(left), Relaxed);
            }
            Ok(Vec::new())
        })
        .await
    }

    /// Runs `work` after any other park or wake. It goes on even if the client hangs up.
    async fn move_memory<F>(
        self: Arc<Self>,
        work: impl FnOnce(Arc<Self>, Status) -> F,
    ) -> anyhow::Result<Moved>
    where
        F: Future<Output = anyhow::Result<Vec<String>>> + Send + 'static,
    {
        self.changed.require_allowed()?;
        let turn = Arc::clone(&self.parking.turn).acquire_owned().await;
        let before = self.status().await?;
        ensure!(before.state == State::Running, "the guest is paused; resume it first");
        before.obstacle().map_or(Ok(()), |reason| Err(anyhow::anyhow!("{reason}")))?;
        let (resident_before_bytes, work) =
            (before.resident_bytes, work(Arc::clone(&self), before));
        let (warnings, _turn) = tokio::spawn(async { (work.await, turn) }).await?;
        let after = self.process.figures().context("it has stopped")?;
        Ok(Moved {
            resident_before_bytes,
            resident_bytes: Some(after.resident),
            swapped_bytes: Some(after.swapped),
            warnings: warnings?,
        })
    }

    /// Returns a warning if the trim is not complete.
    async fn trim(&self, mut status: Status, wakes: u64) -> anyhow::Result<Option<String>> {
        if status.can_trim() != Some(true) {
            return Ok(Some(
                "it is not trimmed, because its balloon lacks a setting that `ebb doctor` names"
                    .into(),
            ));
        }
        let (mut trim, started) = (ManualTrim::default(), Instant::now());
        let time = BALLOON_TIMEOUT * u32::try_from(status.memory_bytes.div_ceil(1 << 30))?;
        while started.elapsed() < time {
            ensure!(self.parking.wakes.load(Relaxed) == wakes, "a wake has interrupted the park");
            match trim.step(started.elapsed(), &status.for_manual_trim()) {
                ManualStep::Release(Reason::Done) => return Ok(None),
                ManualStep::Release(reason) => {
                    return Ok(Some(format!("the trim is incomplete, because {reason}")));
                }
                ManualStep::Hold { lease, .. } => self.lease(Holder::Trim, lease, LEASE_TIME)?,
            }
            sleep(POLL_PERIOD).await;
            status = self.status().await?;
        }
        Ok(Some(format!("the trim is incomplete after {} s", time.as_secs())))
    }

    async fn wait_for_deflation(&self) -> anyhow::Result<()> {
        let (mut least, mut since) = (u64::MAX, Instant::now());
        while since.elapsed() < DEFLATE_TIMEOUT {
            let balloon = self.status().await?.balloon;
            if balloon.actual_bytes <= balloon.target_bytes {
                break;
            }
            if balloon.actual_bytes >> 24 < least {
                (least, since) = (balloon.actual_bytes >> 24, Instant::now());
            }
            sleep(POLL_PERIOD).await;
        }
        Ok(())
    }

    /// Starts a page-out, unless a park or a wake is in progress.
    pub(super) fn start_page_out(&self) -> anyhow::Result<()> {
        self.changed.require_allowed()?;
        let turn = Arc::clone(&self.parking.turn)
            .try_acquire_owned()
            .context("a park or a wake is in progress")?;
        let (name, paging) = (self.name.clone(), self.paging_out(self.parking.wakes.load(Relaxed)));
        tokio::spawn(async move {
            if let Err(error) = paging.await {
                tracing::warn!("{name}: cannot page it out: {error:#}");
            }
            drop(turn);
        });
        Ok(())
    }

    fn paging_out(&self, wakes: u64) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let (process, parking) = (Arc::clone(&self.process), Arc::clone(&self.parking));
        let page_out = move || {
            let swapped = || process.figures().map_or(0, |figures| figures.swapped);
            let before = swapped();
            process.drop_disk_cache();
            let outcome = process
                .guest_ram()?
                .page_out(|| parking.wakes.load(Relaxed) == wakes && crate::swap().is_usable());
            parking.paged_out.fetch_add(swapped().saturating_sub(before), Relaxed);
            outcome
        };
        async { tokio::task::spawn_blocking(page_out).await? }
    }
}
