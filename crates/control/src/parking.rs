//! Parking a guest whose job is done, and waking it for the next.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_api::firecracker::State;
use ebb_api::{Holder, Moved, PagingStatus};
use ebb_memory::{Backing, Direction};
use ebb_reclaim::Reason;
use parking_lot::Mutex;
use strum::VariantArray;
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

use crate::Vm;
use crate::http::Refusal;

pub(crate) const POLL_PERIOD: Duration = Duration::from_millis(50);
/// A wake leaves less than this in swap without comment. Pages in the balloon may be among it.
const NOTABLE_SWAP: u64 = 4 << 20;
const PAUSED: &str = "the guest is paused; resume it first, with `ebb resume`";

pub(crate) struct Parking {
    /// Held by the park or wake that is in progress.
    turn: Arc<Semaphore>,
    /// Interrupts the parks that were requested before it, whether or not they have had their turn.
    wake_requested: watch::Sender<()>,
    woken_at: Mutex<Option<Instant>>,
}

impl Default for Parking {
    fn default() -> Self {
        let turn = Arc::new(Semaphore::new(1));
        Self { turn, wake_requested: watch::Sender::new(()), woken_at: Mutex::default() }
    }
}

/// What was left undone, or why nothing could be done.
type Outcome = Result<Vec<String>, Refusal>;

impl Vm {
    pub(crate) fn paging_status(&self) -> PagingStatus {
        let (paging, woken_at) = (self.machine.balloon.paging(), *self.parking.woken_at.lock());
        let (paged, millis) =
            (paging.paged(), |at: Instant| at.elapsed().as_millis().try_into().ok());
        PagingStatus {
            busy: paging.is_busy() || self.parking.turn.available_permits() == 0,
            paged_out_bytes: paged.out,
            fetched_bytes: paged.fetched,
            woken_ms_ago: woken_at.and_then(millis),
        }
    }

    /// Trims the guest, unless a wake interrupts that.
    pub(crate) async fn trim(self: Arc<Self>) -> Result<Moved, Refusal> {
        self.until_woken("trim", async |vm| Ok(vm.trim_now().await)).await
    }

    /// Trims the guest, and pages out what is left.
    pub(crate) async fn park(self: Arc<Self>) -> Result<Moved, Refusal> {
        let backing = self.config.machine.memory.backing;
        let park = async |vm: Arc<Self>| {
            *vm.parking.woken_at.lock() = None;
            let warnings = vm.trim_now().await;
            vm.page(Direction::Out).await.map(|()| warnings)
        };
        let mut moved = self.until_woken("park", park).await?;
        let obstacle = if backing == Backing::Hugetlb {
            "hugetlb pages cannot be swapped".into()
        } else if !ebb_memory::has_swap() {
            Reason::NoSwap.to_string()
        } else if moved.swapped_bytes == Some(0) {
            "swap is full, or the guest's cgroup may not use it".into()
        } else {
            return Ok(moved);
        };
        moved.warnings.push(format!("nothing is offloaded, because {obstacle}"));
        Ok(moved)
    }

    /// Ends any trim, and fetches the guest's memory from swap.
    pub(crate) async fn wake(self: Arc<Self>) -> Result<Moved, Refusal> {
        self.wait_until_running().await?;
        self.parking.wake_requested.send_replace(());
        let mut moved = self
            .move_memory(async |vm| {
                *vm.parking.woken_at.lock() = Some(Instant::now());
                for &holder in Holder::VARIANTS {
                    vm.change(|settings| settings.targets.set_lease(holder, None));
                }
                vm.page(Direction::In).await?;
                vm.wait_for_deflation().await;
                Ok(Vec::new())
            })
            .await?;
        if moved.swapped_bytes.is_some_and(|swapped| swapped >= NOTABLE_SWAP) {
            moved.warnings.push(
                "some memory stays in swap, because the host or its budget has no room for it"
                    .into(),
            );
        }
        Ok(moved)
    }

    /// Starts a page-out, unless that would undo a wake that is in progress.
    pub(crate) fn start_page_out(&self) -> Result<(), Refusal> {
        if !self.machine.is_running() {
            return Err(Refusal(PAUSED.into()));
        }
        if self.parking.turn.available_permits() == 0 {
            return Err(Refusal(
                "a trim, a park or a wake is in progress; try again after it".into(),
            ));
        }
        self.machine.balloon.page(Direction::Out);
        Ok(())
    }

    /// Runs `work`, which may hold the trim's lease. A wake ends it.
    async fn until_woken<F>(
        self: Arc<Self>,
        noun: &'static str,
        work: impl FnOnce(Arc<Self>) -> F + Send + 'static,
    ) -> Result<Moved, Refusal>
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let mut wakes = self.parking.wake_requested.subscribe();
        self.move_memory(move |vm| async move {
            let outcome = tokio::select! {
                biased;
                _ = wakes.changed() => Err(Refusal(format!("a wake has interrupted the {noun}"))),
                outcome = work(Arc::clone(&vm)) => outcome,
            };
            vm.change(|settings| settings.targets.set_lease(Holder::Trim, None));
            outcome
        })
        .await
    }

    /// Runs `work` after any other park or wake. Once it has started, it goes on even if the client hangs up.
    async fn move_memory<F>(
        self: Arc<Self>,
        work: impl FnOnce(Arc<Self>) -> F,
    ) -> Result<Moved, Refusal>
    where
        F: Future<Output = Outcome> + Send + 'static,
    {
        let turn = Arc::clone(&self.parking.turn).acquire_owned().await;
        self.wait_until_running().await?;
        let measure = || self.blocking(|vm| vm.machine.ram.residency().ok());
        let (before, work) = (measure().await, work(Arc::clone(&self)));
        let (outcome, _turn) =
            tokio::spawn(async { (work.await, turn) }).await.expect("a panic ends the process");
        let (warnings, after) = (outcome?, measure().await);
        Ok(Moved {
            resident_before_bytes: before.map(|residency| residency.resident),
            resident_bytes: after.map(|residency| residency.resident),
            swapped_bytes: after.map(|residency| residency.swapped),
            warnings,
        })
    }

    /// A pause for a save is waited out, and any other is refused.
    async fn wait_until_running(&self) -> Result<(), Refusal> {
        loop {
            match self.state_and_saving() {
                (State::Running, _) => return Ok(()),
                (_, true) => self.wait_for_save().await,
                (_, false) => return Err(Refusal(PAUSED.into())),
            }
        }
    }

    async fn page(&self, direction: Direction) -> Result<(), Refusal> {
        self.machine.balloon.page(direction);
        while self.machine.balloon.paging().is_busy() {
            self.wait_until_running().await?;
            sleep(POLL_PERIOD).await;
        }
        Ok(())
    }
}
