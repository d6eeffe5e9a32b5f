//! Trimming with the balloon.
//!
//! Linux fills a balloon from its smallest free blocks first. Free page reporting skips those
//! blocks, so a small balloon takes exactly the unreported memory. Linux gives up page cache only
//! after all its free memory. A trim takes the cache in steps, with new statistics after each,
//! until the guest has only a reserve available.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Controls, Ended, Holder, Order};
use crate::observation::Tolerated;
use crate::tuning::*;
use crate::{Action, Balloon, Reason};

/// A balloon's targets are whole huge pages.
const HUGE_PAGE: u64 = 2 << 20;

/// A trim in progress. Dropping it deflates the balloon, down to what is to be kept.
struct Trim<'a> {
    guest: &'a dyn Controls,
    order: Order,
    /// The balloon at the start of the trim.
    first: Balloon,
    /// The balloon at the latest poll.
    last: Balloon,
    target: u64,
    /// What stays in the balloon after the trim. It is 0 unless the trim succeeds.
    kept: u64,
}

impl Drop for Trim<'_> {
    fn drop(&mut self) {
        self.guest.lease(Holder::Trim, self.kept, SETTLE_TIME);
    }
}

/// Carries out an order for [`Action::TrimFree`] or [`Action::Trim`].
pub(super) async fn with_balloon(guest: &dyn Controls, order: Order) -> Ended {
    let first = match fresh_balloon(guest).await {
        Ok(balloon) => balloon,
        Err(reason) => return reason.into(),
    };
    let mut trim = Trim { guest, order, first, last: first, target: 0, kept: 0 };
    // A guest can move its balloon as slowly as it likes, so the whole trim has a timeout. That is
    // long, because QEMU's balloon needs over a minute for each GiB on a slow host.
    let gib = u32::try_from(first.size.div_ceil(1 << 30)).unwrap_or(u32::MAX);
    match timeout(2 * HALF_LIFE * gib, trim.run()).await.unwrap_or(Err(Reason::NoProgress)) {
        Ok(()) => {
            trim.kept =
                trim.last.actual.min(trim.target).min(order.keep_bytes) / HUGE_PAGE * HUGE_PAGE;
            Ended { kept_bytes: trim.kept, ..Reason::Done.into() }
        }
        Err(Reason::NoProgress) => Ended {
            shortfall_bytes: trim.target.saturating_sub(trim.last.actual),
            ..Reason::NoProgress.into()
        },
        Err(reason) => reason.into(),
    }
}

/// The balloon, with statistics that the guest has given since this was called.
async fn fresh_balloon(guest: &dyn Controls) -> Result<Balloon, Reason> {
    let asked = Instant::now();
    while asked.elapsed() < LEASE_TIME {
        match guest.balloon().await {
            Ok(balloon) if balloon.stats.age() <= asked.elapsed() => return Ok(balloon),
            Ok(_) | Err(Reason::Unresponsive) => sleep(guest.poll_period()).await,
            Err(reason) => return Err(reason),
        }
    }
    Err(Reason::Unresponsive)
}

impl Trim<'_> {
    async fn run(&mut self) -> Result<(), Reason> {
        if self.order.action == Action::TrimFree {
            let amount = self.order.bytes.min(self.last.free()).min(self.last.room());
            self.inflate(amount.min(self.allowance().await), false).await?;
        } else {
            self.take_cache().await?;
        }
        // A VMM waits half a second for the rest of a huge page before it discards a part of one,
        // so the balloon has to stay inflated for longer than that.
        self.hold(Duration::from_millis(600)).await;
        Ok(())
    }

    /// How much the balloon may take without pushing the guest below the order's floor, assuming
    /// that every page it takes is resident.
    async fn allowance(&self) -> u64 {
        if self.order.floor_bytes == 0 {
            return u64::MAX;
        }
        let (resident, _) = self.guest.residency().await.unwrap_or_default();
        resident.saturating_sub(self.order.floor_bytes)
    }

    async fn take_cache(&mut self) -> Result<(), Reason> {
        loop {
            let taken = self.first.cache().saturating_sub(self.last.cache());
            let wanted = self.order.bytes.saturating_sub(taken);
            let room = self.last.room().min(self.allowance().await);
            if wanted < HUGE_PAGE {
                return Ok(());
            }
            if room < 2 * HUGE_PAGE {
                break;
            }
            let free = self.last.available().saturating_sub(self.last.cache());
            let cache_step = wanted.min(room / 2).max(MIN_GAIN);
            self.inflate(room.min(free + cache_step), false).await?;
        }
        // The last step leaves the guest too little memory to work with, so it is skipped if the
        // balloon is to stay inflated.
        let rest = self.evictable_cache().saturating_sub(self.last.reserve() / 2);
        let stays = self.order.keep_bytes > self.last.actual;
        if !stays && rest >= 2 * HUGE_PAGE && rest <= self.allowance().await {
            self.inflate(rest, true).await?;
        }
        Ok(())
    }

    /// Estimates how much page cache the guest can still evict, once its available memory is down
    /// to the reserve.
    ///
    /// By then Linux keeps its free memory at the low watermark, so the free figure gives that
    /// watermark. `MemAvailable` leaves out half of the cache or one watermark's worth, whichever
    /// is less. It also subtracts the gap to the high watermark, which is about a quarter of the
    /// low one. The estimate adds both back.
    fn evictable_cache(&self) -> u64 {
        let Balloon { size, actual, stats } = self.last;
        let Some(watermark) = stats.free_bytes else { return 0 };
        let available = self.last.available();
        let estimate = (available + available.min(watermark)).saturating_add(watermark / 4);
        estimate.min(self.last.cache()).min(size.saturating_sub(actual) / 2)
    }

    /// Returns once the balloon has taken `amount` more, and the guest has given new statistics.
    /// The size of the last step is only an estimate, so it is no error if that step falls short.
    async fn inflate(&mut self, amount: u64, is_last: bool) -> Result<(), Reason> {
        self.target = (self.last.actual + amount) / HUGE_PAGE * HUGE_PAGE;
        let stall_timeout = if is_last { Duration::from_secs(1) } else { REACTION_TIME };
        let mut reached = self.last.actual;
        let mut since = Instant::now();
        while self.last.actual < self.target {
            self.hold(self.guest.poll_period()).await;
            self.update(self.guest.balloon().await?, is_last)?;
            if self.last.actual >= reached + HUGE_PAGE {
                reached = self.last.actual;
                since = Instant::now();
            } else if since.elapsed() >= stall_timeout && self.last.actual < self.target {
                return if is_last { Ok(()) } else { Err(Reason::NoProgress) };
            }
        }
        self.update(fresh_balloon(self.guest).await?, is_last)
    }

    /// Renews the lease on the target, and waits for `time`.
    async fn hold(&self, time: Duration) {
        self.guest.lease(Holder::Trim, self.target, LEASE_TIME);
        sleep(time).await;
    }

    /// Stores the balloon's new state, and fails if the guest is in distress.
    fn update(&mut self, balloon: Balloon, is_last: bool) -> Result<(), Reason> {
        let before = std::mem::replace(&mut self.last, balloon);
        let expected = before.actual.min(self.target);
        // The last step takes memory from the guest's reserve on purpose.
        let tolerated = Tolerated { low_memory: is_last, swapping: self.order.may_swap };
        let is_distressed = balloon.shows_distress(expected, &self.first.stats, tolerated);
        if is_distressed { Err(Reason::Distress) } else { Ok(()) }
    }
}

/// Waits until the balloon has deflated to its target, or has stopped deflating. Deflating touches
/// the guest's `struct page` of each page, so after an early page-out those would come straight
/// back from swap.
pub(super) async fn wait_for_deflation(guest: &dyn Controls) {
    let mut least = u64::MAX;
    let mut since = Instant::now();
    while since.elapsed() < SETTLE_TIME
        && let excess @ 1.. = guest.balloon_excess().await
    {
        if excess + MIN_GAIN <= least {
            least = excess;
            since = Instant::now();
        }
        sleep(guest.poll_period()).await;
    }
}
