//! Guests of other VMMs: libvirt, QEMU, Firecracker and Cloud Hypervisor.
//!
//! A task for each `--manage` lists what is there. A task for each endpoint then waits for its guest, adopts it, and
//! is its [`keeper`] until it has gone. The service sees a [`ManagedGuest`] as it sees an ebb guest.

mod activity;
mod advice;
mod changes;
mod driver;
mod guest;
mod journal;
mod keeper;
mod monitor;
mod paging;
mod process;
mod ram;
mod rules;
mod source;
mod squeeze;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use ebb_api::{Name, RuntimeDir, Status};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::changes::Changed;
pub use self::guest::ManagedGuest;
use self::journal::{Changes, Journal, Record};
use self::monitor::{Endpoint, Monitor, Reading, Stale, in_time};
use self::process::VmmProcess;
pub use self::rules::Rules;
pub use self::source::Source;
use crate::{Discovery, Vmm};

const SCAN_PERIOD: Duration = Duration::from_secs(2);
/// An endpoint whose guest has not been started, or is not for this task, is tried less and less often, down to this.
const MAX_WAIT_PERIOD: Duration = Duration::from_secs(8);
/// The same for one that keeps failing.
const MAX_RETRY_PERIOD: Duration = Duration::from_secs(30);
/// How long undoing may take. It is longer than a balloon is given to show whose target it follows.
const UNDO_TIMEOUT: Duration = Duration::from_secs(25);
/// Larger than any guest can be.
const MAX_GUEST_SIZE: u64 = 1 << 42;

/// The guests of a host: ebb's own, and those that `--manage` names.
pub struct Manager {
    runtime: RuntimeDir,
    rules: Rules,
    /// `None` if nothing may be changed.
    journal: Option<Arc<Journal>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    guests: BTreeMap<Name, Arc<ManagedGuest>>,
    /// Every guest that has a keeper, by its process. That includes those whose changes are only being undone.
    kept: BTreeMap<u32, Arc<ManagedGuest>>,
    is_stopping: bool,
}

/// A guest whose VMM has answered.
struct Found {
    process: VmmProcess,
    monitor: Box<dyn Monitor>,
    reading: Reading,
}

impl Manager {
    /// Starts to undo what an earlier service has left, unless it `is_dry_run`, and to look for guests. The caller
    /// must be the only service of `runtime`.
    pub fn start(
        runtime: RuntimeDir,
        sources: &[Source],
        rules: Rules,
        is_dry_run: bool,
    ) -> anyhow::Result<Arc<Self>> {
        let journal = if is_dry_run {
            None
        } else {
            Journal::open(&runtime, !sources.is_empty())?.map(Arc::new)
        };
        let manager = Arc::new(Self { runtime, rules, journal, state: Mutex::default() });
        for record in
            manager.journal.as_deref().map(Journal::records).transpose()?.into_iter().flatten()
        {
            manager.undo(record)?;
        }
        for source in sources {
            tokio::spawn(Arc::clone(&manager).scan(source.clone()));
        }
        Ok(manager)
    }

    /// Reads each guest that `sources` name once, and changes nothing. Each outcome comes with what it is about.
    pub async fn survey(
        sources: &[Source],
        rules: &Rules,
    ) -> Vec<(String, anyhow::Result<Status>)> {
        let mut outcomes = Vec::new();
        let mut reads = Vec::new();
        for source in sources {
            let listed = source.list().await.and_then(|listed| {
                ensure!(!listed.is_empty(), "it has no guest at present");
                Ok(listed)
            });
            let listed = listed.map_err(|error| outcomes.push((source.to_string(), Err(error))));
            for (endpoint, given) in listed.into_iter().flatten() {
                let name = Name::from_any(&given, 0);
                let rule = rules.find(&[&given, &name.to_string()]);
                if rule.exclude {
                    continue;
                }
                let about = name.to_string();
                let read = async move {
                    let found = find(&endpoint)
                        .await?
                        .context("its guest has not been started, or runs under ebb")?;
                    let changed = Changed::new(None, record(endpoint, &found.process));
                    ManagedGuest::new(name, rule, found.process, changed)
                        .describe(&found.reading, 0)
                        .context("it has stopped")
                };
                reads.push((about, tokio::spawn(read)));
            }
        }
        for (about, read) in reads {
            outcomes.push((about, read.await.unwrap_or_else(|error| Err(error.into()))));
        }
        outcomes
    }

    /// The managed guest of this name.
    pub fn guest(&self, name: &Name) -> Option<Arc<ManagedGuest>> {
        self.state.lock().guests.get(name).cloned()
    }

    /// Undoes every change, and gives the guests up. What cannot be undone in time stays recorded.
    pub async fn stop(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + UNDO_TIMEOUT;
        let kept = || self.state.lock().kept.clone().into_values();
        self.state.lock().is_stopping = true;
        kept().for_each(|guest| guest.wish(|wishes| wishes.is_leaving = true));
        let changed = || {
            kept()
                .filter(|guest| guest.changed.get() != Changes::default())
                .map(|guest| guest.name.to_string())
                .collect::<Vec<_>>()
        };
        while !changed().is_empty() {
            ensure!(
                Instant::now() < deadline,
                "the changes to {} could not be undone; run `ebb host --undo` once its VMM answers",
                changed().join(", ")
            );
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    fn undo(self: &Arc<Self>, record: Record) -> anyhow::Result<()> {
        let pid = record.pid;
        let monitor = record.endpoint.monitor(record.pid);
        let process =
            VmmProcess::open(pid).ok().filter(|process| process.start_time == record.start_time);
        let changed = Changed::new(self.journal.clone(), record);
        let Some(process) = process else {
            changed.protect(None, 0)?;
            return changed.record(|changes| *changes = Changes::default());
        };
        tracing::info!("undoing what an earlier service has changed in the guest of process {pid}");
        let guest = Arc::new(ManagedGuest::new(
            Name::from_any(&format!("process-{pid}"), 0),
            Default::default(),
            process,
            changed,
        ));
        guest.wishes.lock().is_leaving = true;
        self.state.lock().kept.insert(pid, Arc::clone(&guest));
        let manager = Arc::clone(self);
        tokio::spawn(async move { manager.keep(&guest, monitor).await });
        Ok(())
    }

    async fn keep(&self, guest: &Arc<ManagedGuest>, monitor: Box<dyn Monitor>) {
        keeper::keep(guest, monitor).await;
        let mut state = self.state.lock();
        state.kept.remove(&guest.process.pid);
        state.guests.retain(|_, other| !Arc::ptr_eq(other, guest));
    }

    async fn scan(self: Arc<Self>, source: Source) {
        // Dropping an endpoint's sender tells its task that it is no longer listed.
        let mut listed = BTreeMap::new();
        let mut has_warned = false;
        loop {
            match source.list().await {
                Ok(found) => {
                    let endpoints: BTreeSet<_> =
                        found.iter().map(|(endpoint, _)| endpoint).collect();
                    listed.retain(|endpoint, _| endpoints.contains(endpoint));
                    for (endpoint, name) in found {
                        listed.entry(endpoint).or_insert_with_key(|endpoint| {
                            let (sender, is_listed) = watch::channel(());
                            tokio::spawn(Arc::clone(&self).tend(endpoint.clone(), name, is_listed));
                            sender
                        });
                    }
                    has_warned = false;
                }
                Err(error) if !std::mem::replace(&mut has_warned, true) => {
                    tracing::warn!("{source}: {error:#}; it is tried again every {SCAN_PERIOD:?}");
                }
                Err(_) => {}
            }
            sleep(SCAN_PERIOD).await;
        }
    }

    /// Manages each guest that comes to be at `endpoint`. One that has been adopted is kept for as long as it runs.
    async fn tend(
        self: Arc<Self>,
        endpoint: Endpoint,
        given: String,
        is_listed: watch::Receiver<()>,
    ) {
        let plain = Name::from_any(&given, 0);
        if self.rules.find(&[&given, &plain.to_string()]).exclude {
            return tracing::info!("{plain}: excluded by the config file");
        }
        let mut pause = SCAN_PERIOD;
        let mut has_warned = false;
        while is_listed.has_changed().is_ok() {
            match find(&endpoint).await {
                Ok(Some(found)) => {
                    pause = MAX_WAIT_PERIOD.min(pause * 2);
                    has_warned = false;
                    if let Some(guest) = self.adopt(&endpoint, &given, found.process) {
                        let missing =
                            guest.describe(&found.reading, 0).and_then(|status| status.managed);
                        if missing.is_some_and(|managed| !managed.missing.is_empty()) {
                            tracing::info!(
                                "{}: `ebb doctor` names settings that would save more",
                                guest.name
                            );
                        }
                        self.keep(&guest, found.monitor).await;
                        pause = SCAN_PERIOD;
                    }
                }
                Ok(None) => pause = MAX_WAIT_PERIOD.min(pause * 2),
                Err(error) if error.is::<Stale>() => pause = SCAN_PERIOD,
                // A VMM that is starting or ending fails once.
                Err(error) => {
                    if pause > SCAN_PERIOD && !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(
                            "{plain} is not managed as a guest of {}: {error:#}",
                            endpoint.kind()
                        );
                    }
                    pause = MAX_RETRY_PERIOD.min(pause * 2);
                }
            }
            sleep(pause).await;
        }
    }

    /// Returns `None` if its process has a keeper already, as when it has two sockets.
    fn adopt(
        &self,
        endpoint: &Endpoint,
        given: &str,
        process: VmmProcess,
    ) -> Option<Arc<ManagedGuest>> {
        let mut state = self.state.lock();
        if state.is_stopping || state.kept.contains_key(&process.pid) {
            return None;
        }
        let is_free = |name: &Name| {
            !state.guests.contains_key(name)
                && self.runtime.socket(name).symlink_metadata().is_err()
        };
        let name = (0..).map(|taken| Name::from_any(given, taken)).find(is_free)?;
        let rule = self.rules.find(&[given, &Name::from_any(given, 0).to_string()]);
        let changed = Changed::new(self.journal.clone(), record(endpoint.clone(), &process));
        let guest = Arc::new(ManagedGuest::new(name.clone(), rule, process, changed));
        state.kept.insert(guest.process.pid, Arc::clone(&guest));
        state.guests.insert(name, Arc::clone(&guest));
        Some(guest)
    }
}

fn record(endpoint: Endpoint, process: &VmmProcess) -> Record {
    Record {
        endpoint,
        pid: process.pid,
        start_time: process.start_time,
        changes: Changes::default(),
    }
}

async fn find(endpoint: &Endpoint) -> anyhow::Result<Option<Found>> {
    let process = VmmProcess::open(endpoint.pid()?)?;
    let mut monitor = endpoint.monitor(process.pid);
    let Some(reading) = in_time(monitor.read()).await? else { return Ok(None) };
    ensure!(reading.size <= MAX_GUEST_SIZE, "it claims a size of over 4 TiB");
    Ok(Some(Found { process, monitor, reading }))
}

impl Discovery for Arc<Manager> {
    fn guests(&self) -> Vec<Name> {
        let mut names = self.runtime.guests();
        let mut state = self.state.lock();
        // An ebb guest has its name from its user, so a managed guest makes way, and is adopted under another.
        for guest in names.iter().filter_map(|name| state.guests.remove(name)) {
            guest.wish(|wishes| wishes.is_leaving = true);
        }
        names.extend(state.guests.keys().cloned());
        names
    }

    fn connect(&self, name: &Name) -> Arc<dyn Vmm> {
        match self.guest(name) {
            Some(guest) => guest,
            None => self.runtime.connect(name),
        }
    }
}
