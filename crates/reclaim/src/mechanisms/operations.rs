//! The operations that move a guest's memory: the policy's orders, and an operator's trims, parks
//! and wakes. Only one of them runs at a time for each guest.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use strum::VariantArray;
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::trim::{wait_for_deflation, with_balloon};
use super::{Controls, Ended, Holder, Order, Refusal, activity};
use crate::tuning::*;
use crate::{Action, Reason};

/// The state that the mechanisms keep for one guest: a lock that serialises operations, and the
/// guest's last wake.
pub struct Operations {
    lock: Arc<Semaphore>,
    /// A wake signals this to interrupt every earlier operation, whether that is running or is
    /// still waiting for the lock.
    wake_requested: watch::Sender<()>,
    woken_at: Mutex<Option<Instant>>,
}

impl Default for Operations {
    fn default() -> Self {
        Self {
            lock: Arc::new(Semaphore::new(1)),
            wake_requested: watch::Sender::new(()),
            woken_at: Mutex::default(),
        }
    }
}

impl Operations {
    /// Whether an order, a trim, a park or a wake is in progress.
    pub fn is_busy(&self) -> bool {
        self.lock.available_permits() == 0
    }

    /// The time since the last wake, unless the guest has been parked since.
    pub fn woken_ago(&self) -> Option<Duration> {
        self.woken_at.lock().map(|at| at.elapsed())
    }
}

/// The reply to `POST /ebb/v1/trim`, `POST /ebb/v1/park` and `POST /ebb/v1/wake`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Moved {
    /// Host memory behind guest RAM at the start.
    pub resident_before_bytes: Option<u64>,
    /// Host memory behind guest RAM at the end.
    pub resident_bytes: Option<u64>,
    /// Guest RAM in the host's swap at the end.
    pub swapped_bytes: Option<u64>,
    /// What was left undone, and why.
    pub warnings: Vec<String>,
}

/// Carries out an order. Dropping the future cancels the order, so it does not outlive the client
/// that gave it.
pub async fn carry_out(guest: &dyn Controls, order: Order) -> Result<Ended, Refusal> {
    let mut wakes = guest.operations().wake_requested.subscribe();
    if order.idle_ms.is_some() && guest.operations().woken_ago().is_some_and(|age| age < WAKE_TIME)
    {
        return Ok(Reason::Woken.into());
    }
    let activity_seen = async {
        match order.idle_ms.map(Duration::from_millis) {
            Some(idle) if guest.idle_time() < idle => {}
            Some(_) => activity::wait_for(guest, order.action).await,
            None => std::future::pending().await,
        }
    };
    let work = async {
        let _permit = guest.operations().lock.acquire().await;
        guest.check().await?;
        match order.action {
            Action::TrimFree | Action::Trim => {
                let ended = with_balloon(guest, order).await;
                wait_for_deflation(guest).await;
                Ok(ended)
            }
            Action::TrimByInit => match guest.trim_by_init().await {
                Some(outcome) => outcome.map(|()| Reason::Done.into()),
                None => Err("the guest does not run ebb's init".into()),
            },
            Action::Park => {
                let outside_cpu = guest.page_out(order.bytes).await?;
                Ok(Ended { outside_cpu, ..Reason::Done.into() })
            }
            _ => Err("the action must be trim_free, trim, trim_by_init or park".into()),
        }
    };
    tokio::select! {
        biased;
        _ = wakes.changed() => Ok(Reason::Woken.into()),
        () = activity_seen => Ok(Reason::Busy.into()),
        ended = work => ended,
    }
}

/// Takes all of the guest's page cache, and its unreported free memory.
pub async fn trim<G: Controls>(guest: Arc<G>) -> Result<Moved, Refusal> {
    run_until_woken(guest, "trim", |guest| async move { Ok(trim_all(&*guest).await) }).await
}

/// Trims the guest, and pages out what is left.
pub async fn park<G: Controls>(guest: Arc<G>) -> Result<Moved, Refusal> {
    let park = |guest: Arc<G>| async move {
        *guest.operations().woken_at.lock() = None;
        let warnings = trim_all(&*guest).await;
        guest.page_out(u64::MAX).await.map(|_| warnings)
    };
    let mut moved = run_until_woken(Arc::clone(&guest), "park", park).await?;
    let is_refused = moved.swapped_bytes == Some(0);
    let refusal = is_refused.then(|| "swap is full, or the guest's cgroup may not use it".into());
    let obstacle = guest.swap_obstacle().or(refusal);
    moved.warnings.extend(obstacle.map(|cause| format!("nothing is offloaded, because {cause}")));
    Ok(moved)
}

/// Ends any trim or park, and fetches the guest's memory from swap.
pub async fn wake<G: Controls>(guest: Arc<G>) -> Result<Moved, Refusal> {
    guest.check().await?;
    *guest.operations().woken_at.lock() = Some(Instant::now());
    guest.operations().wake_requested.send_replace(());
    let wake = |guest: Arc<G>| async move {
        for &holder in Holder::VARIANTS {
            guest.lease(holder, 0, Duration::ZERO);
        }
        guest.fetch().await?;
        wait_for_deflation(&*guest).await;
        Ok(Vec::new())
    };
    let mut moved = run_exclusively(guest, wake).await?;
    // A small remainder gets no warning, because it may consist of pages that are in the balloon.
    if moved.swapped_bytes.is_some_and(|swapped| swapped >= MIN_GAIN / 2) {
        let warning =
            "some memory stays in swap, because the host or its budget has no room for it";
        moved.warnings.push(warning.into());
    }
    Ok(moved)
}

/// Trims the guest through its init if it has one, and otherwise with the balloon. Returns warnings
/// about what was left undone.
async fn trim_all(guest: &dyn Controls) -> Vec<String> {
    let mut warnings = Vec::new();
    match guest.trim_by_init().await {
        Some(Ok(())) => return warnings,
        Some(Err(error)) => warnings.push(format!("the balloon is used, because {error}")),
        None => {}
    }
    match with_balloon(guest, Order::all(Action::Trim)).await.reason {
        Reason::Done => {}
        reason => warnings.push(format!("the trim is incomplete, because {reason}")),
    }
    wait_for_deflation(guest).await;
    warnings
}

/// Like [`run_exclusively`], but a wake interrupts the work. `noun` names the work in that error.
async fn run_until_woken<G: Controls, F>(
    guest: Arc<G>,
    noun: &'static str,
    work: impl FnOnce(Arc<G>) -> F + Send + 'static,
) -> Result<Moved, Refusal>
where
    F: Future<Output = Result<Vec<String>, Refusal>> + Send + 'static,
{
    let mut wakes = guest.operations().wake_requested.subscribe();
    run_exclusively(guest, move |guest| async move {
        tokio::select! {
            biased;
            _ = wakes.changed() => Err(format!("a wake has interrupted the {noun}")),
            warnings = work(guest) => warnings,
        }
    })
    .await
}

/// Takes the guest's lock and runs `work`, which returns its warnings. Once started, the work goes
/// on even if the client hangs up.
async fn run_exclusively<G: Controls, F>(
    guest: Arc<G>,
    work: impl FnOnce(Arc<G>) -> F,
) -> Result<Moved, Refusal>
where
    F: Future<Output = Result<Vec<String>, Refusal>> + Send + 'static,
{
    let permit = Arc::clone(&guest.operations().lock).acquire_owned().await;
    guest.check().await?;
    let before = guest.residency().await;
    let work = work(Arc::clone(&guest));
    // The task owns the permit, so the lock stays held if this future is dropped.
    let (warnings, _permit) =
        tokio::spawn(async { (work.await, permit) }).await.map_err(|error| error.to_string())?;
    let warnings = warnings?;
    let after = guest.residency().await;
    Ok(Moved {
        resident_before_bytes: before.map(|(resident, _)| resident),
        resident_bytes: after.map(|(resident, _)| resident),
        swapped_bytes: after.map(|(_, swapped)| swapped),
        warnings,
    })
}
