//! The task that talks to one managed guest's VMM. It carries out the leases on the balloon, has the guest give
//! statistics while they are needed, and undoes both.

use std::time::Duration;

use anyhow::Context;
use tokio::time::{Instant, sleep, sleep_until};

use super::guest::{Latest, ManagedGuest};
use super::journal::{Change, Changes};
use super::monitor::{Balloon, Monitor, Reading, Replaced, in_time};
use super::squeeze::{Squeeze, Step};

/// How often a balloon is read while a write waits for it.
const WAIT_PERIOD: Duration = Duration::from_millis(250);
/// How soon a VMM that has failed is tried again, if something is left to do.
const RETRY_PERIOD: Duration = Duration::from_secs(2);
/// The shortest period that these VMMs have, in seconds.
const STATISTICS_PERIOD: u64 = 1;
/// How long the guest gets to answer the first request for statistics.
const STATISTICS_DELAY: Duration = Duration::from_millis(300);
/// Statistics stay on for this long after a status, if that came within this time of the one before.
const STATISTICS_TIME: Duration = Duration::from_secs(15);
/// After a single status they stay on only for this long.
const SHORT_STATISTICS_TIME: Duration = Duration::from_secs(2);

struct Keeper<'a> {
    guest: &'a ManagedGuest,
    monitor: Box<dyn Monitor>,
    squeeze: Squeeze,
    started: Instant,
    /// The last request for a status that has been taken into account.
    asked: Option<Instant>,
    statistics_until: Instant,
    /// Whether the balloon has yet to be set as the leases want it.
    is_waiting: bool,
}

/// Returns when the VMM has ended or has been replaced, or the guest is being given up and nothing is left to undo.
pub(super) async fn keep(guest: &ManagedGuest, monitor: Box<dyn Monitor>) {
    let started = Instant::now();
    let mut keeper = Keeper {
        guest,
        monitor,
        squeeze: Squeeze::default(),
        started,
        asked: None,
        statistics_until: started,
        is_waiting: false,
    };
    tokio::select! {
        biased;
        () = guest.process.ended() => {}
        () = keeper.run() => {}
    }
    guest.wishes.lock().is_leaving = true;
    guest.latest.send_modify(|latest| {
        (latest.is_last, latest.outcome) =
            (true, Err("it has stopped, or is managed under another name now".into()))
    });
    // A cgroup can outlive its process. All else has either been undone or has gone.
    let forget = |()| guest.changed.record(|changes| *changes = Changes::default());
    if let Err(error) = guest.changed.protect(None, 0).and_then(forget) {
        tracing::warn!("{}: cannot restore its memory.low: {error:#}", guest.name);
    }
}

impl Keeper<'_> {
    async fn run(&mut self) {
        let guest = self.guest;
        let mut has_warned = false;
        loop {
            if guest.wishes.lock().is_leaving {
                if let Err(error) =
                    guest.changed.set_oom_score(None).and(guest.changed.protect(None, 0))
                {
                    tracing::debug!("{}: {error:#}", guest.name);
                }
                let changes = guest.changed.get();
                if changes.balloon.or(changes.statistics_period).is_none() {
                    return;
                }
            }
            let started = Instant::now();
            let outcome = self.step().await;
            if let Err(error) = &outcome
                && error.is::<Replaced>()
            {
                let is_inflated = guest.changed.get().balloon.is_some();
                tracing::warn!(
                    "{}: given up, because {error}{}",
                    guest.name,
                    if is_inflated { "; its balloon stays inflated" } else { "" }
                );
                // If this fails, so did the change that it undoes.
                return drop(guest.changed.set_oom_score(None));
            }
            let outcome = outcome.map_err(|error| format!("{error:#}"));
            if let Err(error) = &outcome
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("{}: cannot use its VMM: {error}", guest.name);
            }
            has_warned &= outcome.is_err();
            let due = self.next_step(outcome.is_err());
            guest.latest.send_replace(Latest {
                started,
                outcome,
                operator: self.squeeze.operator,
                is_last: false,
            });
            tokio::select! {
                () = guest.wishes_changed.notified() => {}
                () = sleep_until(due.unwrap_or(started)), if due.is_some() => {}
            }
        }
    }

    /// When there is something to do, unless a wish comes first.
    fn next_step(&self, has_failed: bool) -> Option<Instant> {
        let changes = self.guest.changed.get();
        let wishes = self.guest.wishes.lock();
        let now = Instant::now();
        if has_failed {
            return changes.balloon.or(changes.statistics_period).map(|_| now + RETRY_PERIOD);
        }
        let is_lapsed = changes.balloon.is_some() && wishes.balloon() == 0;
        let soon = (self.is_waiting || is_lapsed || wishes.is_leaving).then_some(now + WAIT_PERIOD);
        let statistics =
            changes.statistics_period.map(|_| self.statistics_until.max(now + RETRY_PERIOD));
        wishes.leases.next_expiry().into_iter().chain(soon).chain(statistics).min()
    }

    async fn read(&mut self) -> anyhow::Result<Reading> {
        in_time(self.monitor.read()).await?.context("it runs no guest")
    }

    async fn step(&mut self) -> anyhow::Result<Reading> {
        let mut reading = self.read().await?;
        if self.guest.changed.require_allowed().is_ok()
            && let Some(balloon) = reading.balloon
            && self.steer_statistics(&reading, &balloon).await?
        {
            sleep(STATISTICS_DELAY).await;
            reading = self.read().await?;
        }
        match reading.balloon {
            Some(balloon) => self.steer_balloon(&reading, &balloon).await?,
            // It has been unplugged.
            None => self
                .guest
                .changed
                .record(|changes| (changes.balloon, changes.statistics_period) = (None, None))?,
        }
        Ok(reading)
    }

    /// Returns whether it has just turned statistics on.
    async fn steer_statistics(
        &mut self,
        reading: &Reading,
        balloon: &Balloon,
    ) -> anyhow::Result<bool> {
        let (changed, Some(found)) = (&self.guest.changed, balloon.statistics_period) else {
            return Ok(false);
        };
        let (asked, is_leaving) = {
            let wishes = self.guest.wishes.lock();
            (wishes.asked, wishes.is_leaving)
        };
        if let Some(asked) = asked
            && let before = self.asked.replace(asked)
            && before != Some(asked)
        {
            let is_frequent = before.is_some_and(|before| asked < before + STATISTICS_TIME);
            self.statistics_until =
                Instant::now() + if is_frequent { STATISTICS_TIME } else { SHORT_STATISTICS_TIME };
        }
        // Statistics also show whose target an inflated balloon follows.
        let is_wanted = changed.get().balloon.is_some()
            || !is_leaving
                && Instant::now() < self.statistics_until
                && balloon.offered.deflate_on_oom
                && !reading.is_paused
                && !reading.is_migrating;
        let earlier = changed.get().statistics_period.filter(|change| change.explains(found));
        let original = earlier.map_or(found, |change| change.original);
        let change =
            Change::after(earlier, original, if is_wanted { STATISTICS_PERIOD } else { original });
        if change.written != found {
            if is_wanted {
                changed.record(|changes| changes.statistics_period = Some(change))?;
            }
            in_time(self.monitor.set_statistics_period(change.written)).await?;
        }
        changed.record(|changes| changes.statistics_period = change.confirmed())?;
        Ok(is_wanted && change.written != found)
    }

    async fn steer_balloon(&mut self, reading: &Reading, balloon: &Balloon) -> anyhow::Result<()> {
        let ManagedGuest { name, changed, wishes, .. } = self.guest;
        // A target would go along with a guest that migrates, or is paused for a snapshot, and nothing would undo it there.
        let is_safe = balloon.in_use().deflate_on_oom
            && balloon.statistics.is_some()
            && !reading.is_migrating
            && !reading.is_paused
            && balloon.actual <= reading.size;
        let wanted = if is_safe { wishes.lock().balloon().min(reading.size) } else { 0 };
        let balloon = Balloon { actual: balloon.actual.min(reading.size), ..*balloon };
        let step =
            self.squeeze.step(self.started.elapsed(), &balloon, changed.get().balloon, wanted);
        self.is_waiting = matches!(step, Step::Wait | Step::Set(_));
        match step {
            Step::Nothing | Step::Wait => Ok(()),
            Step::Yield => {
                tracing::info!("{name}: someone else has set its balloon, and that target stands");
                wishes.lock().overridden = Some(Instant::now());
                changed.record(|changes| changes.balloon = None)
            }
            Step::Set(change) => {
                // The record of an earlier change is enough to undo that, so a full disk cannot prevent it.
                if change.confirmed().is_some() {
                    changed.record(|changes| changes.balloon = Some(change))?;
                }
                in_time(self.monitor.set_balloon(change.written)).await?;
                changed.record(|changes| changes.balloon = change.confirmed())
            }
        }
    }
}
