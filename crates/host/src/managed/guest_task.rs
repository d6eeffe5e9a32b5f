//! The task that talks to one managed guest's VMM.
//!
//! Other VMMs have no leases, so this task provides them: it sets the balloon as the requested
//! leases want it, turns the guest's statistics on while they are needed, and undoes both.

use std::time::Duration;

use anyhow::Context;
use tokio::time::{Instant, sleep, sleep_until};

use super::client::{Balloon, Reading, Replaced, VmmClient, with_timeout};
use super::guest::ManagedGuest;
use super::journal::Change;
use super::requests::{LastRead, Requests};
use super::trim::{Step, TrimState};

/// How often a balloon is read while the task waits for it to come to rest.
const WAIT_PERIOD: Duration = Duration::from_millis(250);
/// How soon a VMM that has failed is tried again, if something is left to do.
const RETRY_PERIOD: Duration = Duration::from_secs(2);
/// The shortest period between statistics that these VMMs allow, in seconds.
const STATISTICS_PERIOD: u64 = 1;
/// How long the guest gets to answer the first request for statistics.
const STATISTICS_DELAY: Duration = Duration::from_millis(300);
/// How long statistics stay on after a request for a status, if the request before it was no longer
/// ago than this.
const STATISTICS_TIME: Duration = Duration::from_secs(15);
/// How long statistics stay on after any other request for a status.
const SHORT_STATISTICS_TIME: Duration = Duration::from_secs(2);

struct ManagedTask<'a> {
    guest: &'a ManagedGuest,
    client: Box<dyn VmmClient>,
    trim: TrimState,
    started: Instant,
    /// The last request for a status that has been taken into account.
    status_asked_at: Option<Instant>,
    /// Statistics are wanted until this time.
    statistics_until: Instant,
    /// Whether the balloon has yet to be set as the leases want it.
    is_waiting: bool,
}

/// Serves the guest's requests. Returns when the VMM has ended or has been replaced, or when the
/// guest has been withdrawn and nothing is left to undo.
pub(super) async fn run(guest: &ManagedGuest, client: Box<dyn VmmClient>) {
    let started = Instant::now();
    let mut task = ManagedTask {
        guest,
        client,
        trim: TrimState::default(),
        started,
        status_asked_at: None,
        statistics_until: started,
        is_waiting: false,
    };
    tokio::select! {
        biased;
        () = guest.process.ended() => {}
        () = task.run() => {}
    }
    guest.requests.lock().is_withdrawn = true;
    guest.last_read.send_modify(|last_read| {
        last_read.is_final = true;
        last_read.outcome = Err("it has stopped, or is managed under another name now".into());
    });
    // A cgroup can outlive its process, so its `memory.low` must be restored. Every other change
    // has either been undone or has gone with the VMM.
    if let Err(error) = guest.tracker.restore_cgroup_and_forget() {
        tracing::warn!("{}: cannot restore its memory.low: {error:#}", guest.name);
    }
}

impl ManagedTask<'_> {
    async fn run(&mut self) {
        let guest = self.guest;
        let mut has_warned = false;
        loop {
            if guest.requests.lock().is_withdrawn {
                if let Err(error) =
                    guest.tracker.set_oom_score(None).and(guest.tracker.protect(None, 0))
                {
                    tracing::debug!("{}: {error:#}", guest.name);
                }
                if !guest.tracker.get().has_any_in_vmm() {
                    return;
                }
            }
            let started = Instant::now();
            let outcome = self.step().await;
            if let Err(error) = &outcome
                && error.is::<Replaced>()
            {
                let is_inflated = guest.tracker.get().balloon.is_some();
                tracing::warn!(
                    "{}: given up, because {error}{}",
                    guest.name,
                    if is_inflated { "; its balloon stays inflated" } else { "" }
                );
                // The error is ignored: if this write fails, so did the one that it undoes.
                let _ = guest.tracker.set_oom_score(None);
                return;
            }
            let outcome = outcome.map_err(|error| format!("{error:#}"));
            if let Err(error) = &outcome
                && !has_warned
            {
                tracing::warn!("{}: cannot use its VMM: {error}", guest.name);
            }
            has_warned = outcome.is_err();
            let due = self.next_step(outcome.is_err());
            guest.last_read.send_replace(LastRead {
                started,
                outcome,
                operator_target: self.trim.operator_target,
                is_final: false,
            });
            tokio::select! {
                () = guest.requests_changed.notified() => {}
                () = sleep_until(due.unwrap_or(started)), if due.is_some() => {}
            }
        }
    }

    /// When the next step is due, or `None` if there is nothing to do until a new request comes.
    fn next_step(&self, has_failed: bool) -> Option<Instant> {
        let changes = self.guest.tracker.get();
        let requests = self.guest.requests.lock();
        let now = Instant::now();
        if has_failed {
            return changes.has_any_in_vmm().then_some(now + RETRY_PERIOD);
        }
        let is_lapsed = changes.balloon.is_some() && requests.balloon() == 0;
        let soon =
            (self.is_waiting || is_lapsed || requests.is_withdrawn).then_some(now + WAIT_PERIOD);
        let statistics =
            changes.statistics_period.map(|_| self.statistics_until.max(now + RETRY_PERIOD));
        requests.leases.next_expiry().into_iter().chain(soon).chain(statistics).min()
    }

    async fn read(&mut self) -> anyhow::Result<Reading> {
        with_timeout(self.client.read()).await?.context("it runs no guest")
    }

    /// Reads the VMM, and brings its statistics period and its balloon into line with the requests.
    async fn step(&mut self) -> anyhow::Result<Reading> {
        let mut reading = self.read().await?;
        if self.guest.tracker.require_allowed().is_ok()
            && let Some(balloon) = reading.balloon
            && self.update_statistics_period(&reading, &balloon).await?
        {
            sleep(STATISTICS_DELAY).await;
            reading = self.read().await?;
        }
        match reading.balloon {
            Some(balloon) => self.update_balloon(&reading, &balloon).await?,
            // The guest has no balloon. If one has been unplugged, its changes have gone with it.
            None => self.guest.tracker.record(|changes| {
                changes.balloon = None;
                changes.statistics_period = None;
            })?,
        }
        Ok(reading)
    }

    /// Shortens the period between statistics while they are wanted, and restores the operator's
    /// afterwards. Returns whether this call has shortened it.
    async fn update_statistics_period(
        &mut self,
        reading: &Reading,
        balloon: &Balloon,
    ) -> anyhow::Result<bool> {
        let Some(found) = balloon.statistics_period else { return Ok(false) };
        let tracker = &self.guest.tracker;
        let Requests { status_asked_at, is_withdrawn, .. } = *self.guest.requests.lock();
        if let Some(asked) = status_asked_at
            && self.status_asked_at != Some(asked)
        {
            let before = self.status_asked_at.replace(asked);
            let is_frequent = before.is_some_and(|before| asked < before + STATISTICS_TIME);
            self.statistics_until =
                Instant::now() + if is_frequent { STATISTICS_TIME } else { SHORT_STATISTICS_TIME };
        }
        let is_wanted_for_status = !is_withdrawn
            && Instant::now() < self.statistics_until
            && balloon.offered.deflate_on_oom
            && !reading.is_paused
            && !reading.is_migrating;
        // Statistics also help to tell whose target an inflated balloon follows.
        let is_wanted = is_wanted_for_status || tracker.get().balloon.is_some();
        let earlier = tracker.get().statistics_period.filter(|change| change.is_ours(found));
        let original = earlier.map_or(found, |change| change.original);
        let change =
            Change::after(earlier, original, if is_wanted { STATISTICS_PERIOD } else { original });
        if change.written != found {
            if is_wanted {
                tracker.record(|changes| changes.statistics_period = Some(change))?;
            }
            with_timeout(self.client.set_statistics_period(change.written)).await?;
        }
        tracker.record(|changes| changes.statistics_period = change.confirmed())?;
        Ok(is_wanted && change.written != found)
    }

    /// Takes the balloon one step towards the requested leases, or back to the operator's target.
    async fn update_balloon(&mut self, reading: &Reading, balloon: &Balloon) -> anyhow::Result<()> {
        let ManagedGuest { name, tracker, requests, .. } = self.guest;
        // A guest that is migrating, or is paused for a snapshot, would take the target along, and
        // nothing would undo it at the other end.
        let is_safe = balloon.in_use().deflate_on_oom
            && balloon.statistics.is_some()
            && !reading.is_migrating
            && !reading.is_paused
            && balloon.actual <= reading.size;
        let wanted = if is_safe { requests.lock().balloon().min(reading.size) } else { 0 };
        let balloon = Balloon { actual: balloon.actual.min(reading.size), ..*balloon };
        let step = self.trim.step(self.started.elapsed(), &balloon, tracker.get().balloon, wanted);
        self.is_waiting = matches!(step, Step::Wait | Step::Set(_));
        match step {
            Step::Nothing | Step::Wait => Ok(()),
            Step::Yield => {
                tracing::info!("{name}: someone else has set its balloon, and that target stands");
                requests.lock().overridden_at = Some(Instant::now());
                tracker.record(|changes| changes.balloon = None)
            }
            Step::Set(change) => {
                // A write that restores the operator's target is not recorded first. The earlier
                // record covers it, and so a full disk cannot prevent it.
                if change.confirmed().is_some() {
                    tracker.record(|changes| changes.balloon = Some(change))?;
                }
                with_timeout(self.client.set_balloon(change.written)).await?;
                tracker.record(|changes| changes.balloon = change.confirmed())
            }
        }
    }
}
