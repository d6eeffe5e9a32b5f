//! Detects that a guest has become active while an order takes memory from it.

use ebb_stats::Tag;
use tokio::time::{Instant, sleep};

use super::Controls;
use crate::Action;
use crate::tuning::*;

/// An idle guest takes fewer minor faults than this in a second. Starting one process takes about
/// this many.
const IDLE_FAULT_RATE: f64 = 200.0;

/// Returns as soon as the guest uses its devices, or its work exceeds an idle guest's by what an
/// idle guest may do in one second.
///
/// Work is normally CPU time. A trim keeps the guest's CPU busy by itself, so during a trim work is
/// the guest's own count of minor faults.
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
            let allowed = idle_rate * then.elapsed().as_secs_f64();
            excess = f64::max(0.0, excess + work - before - allowed);
            if excess > idle_rate {
                return;
            }
        }
        sleep(guest.poll_period()).await;
    }
}
