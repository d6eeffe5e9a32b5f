//! Notices when a guest starts to work while something is being taken from it.

use ebb_stats::Tag;
use tokio::time::{Instant, sleep};

use super::Controls;
use crate::Action;
use crate::tuning::*;

/// An idle guest takes fewer page faults of its own in a second. A new process takes about as many.
const IDLE_FAULT_RATE: f64 = 200.0;

/// Returns as soon as the guest's devices are at work, or it has done a second's worth more than an idle guest does.
///
/// In a trim the guest's CPU is busy with that, so its own count of page faults is watched instead.
pub(super) async fn wait_for(guest: &dyn Controls, action: Action) {
    let idle_rate = if action.is_trim() { IDLE_FAULT_RATE } else { ACTIVE_CPU };
    let started = Instant::now();
    let mut last: Option<(f64, Instant)> = None;
    let mut excess = 0.0;
    while started.elapsed() <= guest.idle_time() {
        let reading = if action.is_trim() {
            let stats = guest.balloon().await.ok().map(|balloon| balloon.stats);
            // Statistics from before the order would count a job that has ended.
            let stats = stats.filter(|stats| stats.age() <= started.elapsed());
            stats.and_then(|stats| stats.get(Tag::MinorFaults)).map(|faults| faults as f64)
        } else {
            Some(guest.cpu_time().as_secs_f64())
        };
        if let Some(work) = reading
            && let Some((before, then)) = last.replace((work, Instant::now()))
        {
            excess =
                f64::max(0.0, excess + work - before - idle_rate * then.elapsed().as_secs_f64());
            if excess > idle_rate {
                return;
            }
        }
        sleep(guest.poll_period()).await;
    }
}
