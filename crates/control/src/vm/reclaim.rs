//! The [`Controls`] of ebb's own VMM, through which `ebb_reclaim` trims, parks and wakes its guest.

use std::time::{Duration, Instant};

use async_trait::async_trait;
use ebb_api::firecracker::State;
use ebb_api::{Holder, PagingStatus};
use ebb_balloon::Control;
use ebb_init::Request;
use ebb_memory::{Backing, Direction};
use ebb_reclaim::mechanisms::{Controls, Operations, Refusal};
use ebb_reclaim::{Balloon, Reason};
use tokio::time::{sleep, timeout};

use super::Vm;

/// How often an operation in progress polls the guest. Activity in the guest cancels an order
/// within about this time.
const POLL_PERIOD: Duration = Duration::from_millis(25);
/// How often an operation asks for new statistics. That is less often than it polls, since each
/// request wakes the guest.
const STATISTICS_PERIOD: Duration = Duration::from_millis(75);
/// How long the init gets to write out and drop its cache.
const INIT_TIMEOUT: Duration = Duration::from_secs(30);
/// Linux reports a batch of free pages every 2 s. Reporting is taken to have finished once less
/// than [`MIN_REPORTED_BYTES`] has been reported in this time.
const REPORTING_QUIET_TIME: Duration = Duration::from_secs(3);
const MIN_REPORTED_BYTES: u64 = 1 << 20;
/// The longest wait for reporting to finish. Linux needs 16 batches to cover its free lists, but a
/// busy guest keeps reporting after that.
const REPORTING_TIMEOUT: Duration = Duration::from_secs(40);
const PAUSED: &str = "the guest is paused; resume it first, with `ebb resume`";

/// Cancels any page-out that is still in progress when this is dropped.
struct PageOutGuard<'a>(&'a Control);

impl Drop for PageOutGuard<'_> {
    fn drop(&mut self) {
        if self.0.paging().is_busy() {
            self.0.page(Direction::Out, 0);
        }
    }
}

impl Vm {
    pub(crate) fn paging_status(&self) -> PagingStatus {
        let paging = self.machine.balloon.paging();
        let paged = paging.paged();
        PagingStatus {
            busy: paging.is_busy() || self.operations.is_busy(),
            paged_out_bytes: paged.out,
            fetched_bytes: paged.fetched,
            woken_ms_ago: self
                .operations
                .woken_ago()
                .and_then(|age| age.as_millis().try_into().ok()),
        }
    }

    /// Starts a page-out, unless that would undo a wake that is in progress.
    pub(crate) fn start_page_out(&self) -> Result<(), Refusal> {
        if !self.machine.is_running() {
            return Err(PAUSED.into());
        }
        if self.operations.is_busy() {
            return Err("a trim, a park or a wake is in progress; try again after it".into());
        }
        self.machine.balloon.page(Direction::Out, u64::MAX);
        Ok(())
    }

    /// Moves up to `bytes` to swap or back, and waits until that is done.
    async fn page(&self, direction: Direction, bytes: u64) -> Result<(), Refusal> {
        self.machine.balloon.page(direction, bytes);
        while self.machine.balloon.paging().is_busy() {
            self.check().await?;
            sleep(POLL_PERIOD).await;
        }
        Ok(())
    }

    /// Has the init drop the guest's page cache, and waits until the guest has reported the freed
    /// pages.
    async fn ask_init_to_trim(&self) -> Result<(), Refusal> {
        let reply = timeout(INIT_TIMEOUT, self.call_init(&Request::Trim)).await;
        // The guest reports free pages of every order for as long as this connection is open.
        let _channel = reply
            .map_err(|_| "the guest's init has not answered")?
            .map_err(|error| error.to_string())?;
        let reported = || self.machine.balloon.discards().reported();
        let started = Instant::now();
        let mut reported_at_progress = reported();
        let mut last_progress = started;
        while last_progress.elapsed() < REPORTING_QUIET_TIME
            && started.elapsed() < REPORTING_TIMEOUT
        {
            sleep(REPORTING_QUIET_TIME / 12).await;
            if reported() - reported_at_progress >= MIN_REPORTED_BYTES {
                reported_at_progress = reported();
                last_progress = Instant::now();
            }
        }
        self.machine.balloon.drop_lazy();
        Ok(())
    }
}

#[async_trait]
impl Controls for Vm {
    fn operations(&self) -> &Operations {
        &self.operations
    }

    fn poll_period(&self) -> Duration {
        POLL_PERIOD
    }

    /// Waits out a pause for a snapshot, and fails if the guest is paused for any other reason.
    async fn check(&self) -> Result<(), Refusal> {
        loop {
            match self.state_and_saving() {
                (State::Running, _) => return Ok(()),
                (_, true) => self.wait_for_save().await,
                (_, false) => return Err(PAUSED.into()),
            }
        }
    }

    async fn residency(&self) -> Option<(u64, u64)> {
        let ram = self.machine.ram.clone();
        let residency = tokio::task::spawn_blocking(move || ram.residency()).await.ok()?.ok()?;
        Some((residency.resident, residency.swapped))
    }

    async fn balloon(&self) -> Result<Balloon, Reason> {
        self.check().await.map_err(|_| Reason::Unresponsive)?;
        let stats = self.machine.balloon.statistics(STATISTICS_PERIOD, Duration::ZERO);
        self.balloon_status(0).for_trim(self.config.machine.memory.size, stats)
    }

    async fn balloon_excess(&self) -> u64 {
        self.machine.balloon.actual().saturating_sub(self.machine.balloon.target())
    }

    fn lease(&self, holder: Holder, bytes: u64, time: Duration) {
        self.change_settings(|settings| settings.leases.balloon.set(holder, bytes, time));
    }

    fn cpu_time(&self) -> Duration {
        self.machine.vcpu_time()
    }

    fn idle_time(&self) -> Duration {
        self.machine.io.activity.idle_time()
    }

    async fn trim_by_init(&self) -> Option<Result<(), Refusal>> {
        let reports = self.balloon_status(0).driver.is_some_and(|driver| driver.reporting);
        if self.config.has_init() && reports { Some(self.ask_init_to_trim().await) } else { None }
    }

    async fn page_out(&self, bytes: u64) -> Result<Duration, Refusal> {
        let _guard = PageOutGuard(&self.machine.balloon);
        self.page(Direction::Out, bytes).await.map(|()| Duration::ZERO)
    }

    async fn fetch(&self) -> Result<(), Refusal> {
        self.page(Direction::In, u64::MAX).await
    }

    fn swap_obstacle(&self) -> Option<String> {
        if self.config.machine.memory.backing == Backing::Hugetlb {
            return Some("hugetlb pages cannot be swapped".into());
        }
        (!ebb_memory::has_swap()).then(|| Reason::NoSwap.to_string())
    }
}
