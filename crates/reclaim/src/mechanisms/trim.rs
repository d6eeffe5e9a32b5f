//! Trimming with the balloon.
//!
//! Linux fills a balloon from its smallest free blocks first. Those are the ones that it has not reported, so a small
//! balloon takes just them. The page cache comes only after all free memory, and is taken in steps, with new statistics
//! after each, until only a reserve is left available.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Controls, Ended, Holder, Order};
use crate::tuning::*;
use crate::{Action, Balloon, Reason};

/// A balloon's targets are whole huge pages.
const BLOCK: u64 = 2 << 20;

/// A trim in progress. Dropping it deflates the balloon, down to what is to be kept.
struct Trim<'a> {
    guest: &'a dyn Controls,
    order: Order,
    first: Balloon,
    last: Balloon,
    target: u64,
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
    // A guest can move its balloon as slowly as it likes. QEMU's needs over a minute for each GiB on a slow host.
    let gib = u32::try_from(first.size.div_ceil(1 << 30)).unwrap_or(u32::MAX);
    match timeout(2 * HALF_LIFE * gib, trim.run()).await.unwrap_or(Err(Reason::NoProgress)) {
        Ok(()) => {
            trim.kept = trim.last.actual.min(trim.target).min(order.keep_bytes) / BLOCK * BLOCK;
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
        // A VMM waits half a second for the rest of a huge page before it discards a part of one.
        self.hold(Duration::from_millis(600)).await;
        Ok(())
    }

    /// All that the balloon takes may be resident, and must not take the guest below the floor.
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
            if wanted < BLOCK {
                return Ok(());
            }
            if room < 2 * BLOCK {
                break;
            }
            let free = self.last.available().saturating_sub(self.last.cache());
            self.inflate(room.min(free + wanted.min(room / 2).max(MIN_GAIN)), false).await?;
        }
        // The last step leaves the guest too little to work with, so it is not for a balloon that stays.
        let rest = self.last_of_cache().saturating_sub(self.last.reserve() / 2);
        let stays = self.order.keep_bytes > self.last.actual;
        if !stays && rest >= 2 * BLOCK && rest <= self.allowance().await {
            self.inflate(rest, true).await?;
        }
        Ok(())
    }

    /// About how much page cache the guest can still evict, once its available memory is down to the reserve.
    ///
    /// Linux keeps its free memory at the low watermark by then. It counts as available only half of the cache, or all
    /// but that watermark's worth, and takes off the gap to the high watermark, which is about a quarter as large.
    fn last_of_cache(&self) -> u64 {
        let Balloon { size, actual, stats } = self.last;
        let Some(watermark) = stats.free_bytes else { return 0 };
        let available = self.last.available();
        let estimate = (available + available.min(watermark)).saturating_add(watermark / 4);
        estimate.min(self.last.cache()).min(size.saturating_sub(actual) / 2)
    }

    /// Returns once the balloon has taken `amount` more, and the guest has given statistics since. The size of the
    /// last step is only an estimate, so that may fall short.
    async fn inflate(&mut self, amount: u64, is_last: bool) -> Result<(), Reason> {
        self.target = (self.last.actual + amount) / BLOCK * BLOCK;
        let patience = if is_last { Duration::from_secs(1) } else { REACTION_TIME };
        let mut reached = self.last.actual;
        let mut since = Instant::now();
        while self.last.actual < self.target {
            self.hold(self.guest.poll_period()).await;
            self.take_in(self.guest.balloon().await?, is_last)?;
            if self.last.actual >= reached + BLOCK {
                reached = self.last.actual;
                since = Instant::now();
            } else if since.elapsed() >= patience && self.last.actual < self.target {
                return if is_last { Ok(()) } else { Err(Reason::NoProgress) };
            }
        }
        self.take_in(fresh_balloon(self.guest).await?, is_last)
    }

    async fn hold(&self, time: Duration) {
        self.guest.lease(Holder::Trim, self.target, LEASE_TIME);
        sleep(time).await;
    }

    /// Fails if the guest has deflated on OOM, has eaten into its reserve, has killed a process or has swapped.
    fn take_in(&mut self, balloon: Balloon, is_last: bool) -> Result<(), Reason> {
        let before = std::mem::replace(&mut self.last, balloon);
        let is_distressed = balloon.actual < before.actual.min(self.target)
            || !is_last && balloon.available() < balloon.reserve() / 2
            || balloon.stats.oom_kills > self.first.stats.oom_kills
            || !self.order.may_swap
                && balloon.stats.swap_out_bytes > self.first.stats.swap_out_bytes;
        if is_distressed { Err(Reason::Distress) } else { Ok(()) }
    }
}

/// Deflating touches the guest's record of each page, which would bring those straight back from swap. So whatever
/// follows a trim waits for this. A balloon that has stopped is not waited for.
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
