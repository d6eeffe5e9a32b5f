//! The guests outside the runtime folder: those of libvirt, QEMU, Firecracker and Cloud Hypervisor, and
//! ebb's own [`registered`] ones.
//!
//! For each `--manage`, a task lists the endpoints that it names: sockets, or libvirt's domains.
//! For each endpoint, another task waits for a guest, adopts it, and runs [`guest_task`] until the
//! guest has gone. The service sees a [`ManagedGuest`] through [`Vmm`], as it sees an ebb guest.

mod activity;
mod advice;
mod changes;
mod client;
mod driver;
mod guest;
mod guest_task;
mod journal;
mod paging;
mod process;
mod ram;
mod registered;
mod requests;
mod rules;
mod source;
mod trim;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use ebb_api::{Name, RuntimeDir, Status};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use self::changes::ChangeTracker;
use self::client::{Endpoint, Reading, Stale, VmmClient, with_timeout};
pub use self::guest::ManagedGuest;
use self::journal::{Changes, Journal, Record};
use self::process::VmmProcess;
use self::registered::Registry;
pub use self::registered::{RegisteredGuest, UserLimit, UserLimits};
use self::rules::Rule;
pub use self::rules::Rules;
pub use self::source::Source;
use crate::adapter::MAX_GUEST_SIZE;
use crate::{Discovery, Vmm};

/// How often each `--manage` is searched for endpoints.
const SCAN_PERIOD: Duration = Duration::from_secs(2);
/// The longest time between two tries of an endpoint whose guest has not been started, or is
/// managed elsewhere. The time doubles with each try.
const MAX_WAIT_PERIOD: Duration = Duration::from_secs(8);
/// The longest time between two tries of an endpoint that keeps failing.
const MAX_RETRY_PERIOD: Duration = Duration::from_secs(30);
/// How long the service waits for its changes to be undone when it stops. This must be longer than
/// the time for which `trim` may delay the release of a balloon.
const UNDO_TIMEOUT: Duration = Duration::from_secs(25);

/// The guests of a host: those in the runtime folder, those that `--manage` names, and for root's service
/// every other guest of ebb.
pub struct Manager {
    runtime: RuntimeDir,
    rules: Rules,
    /// This is `None` in a dry run, and if there is nothing to manage or undo.
    journal: Option<Arc<Journal>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The managed guests that the service is told of.
    guests: BTreeMap<Name, Arc<ManagedGuest>>,
    /// Every guest that has a task, by its process ID. That includes those whose changes are only
    /// being undone.
    by_pid: BTreeMap<u32, Arc<ManagedGuest>>,
    registry: Registry,
    is_stopping: bool,
}

/// A guest whose VMM has answered.
struct Found {
    process: VmmProcess,
    client: Box<dyn VmmClient>,
    reading: Reading,
}

impl Manager {
    /// Starts to look for the guests that `sources` name. Unless `is_dry_run` is set, it also
    /// starts to undo what an earlier service has left. The caller must be the only service of
    /// `runtime`.
    pub fn start(
        runtime: RuntimeDir,
        sources: &[Source],
        rules: Rules,
        limits: UserLimits,
        is_dry_run: bool,
    ) -> anyhow::Result<Arc<Self>> {
        let journal = if is_dry_run {
            None
        } else {
            Journal::open(&runtime, !sources.is_empty() || runtime.is_systems())?.map(Arc::new)
        };
        let state = Mutex::new(State { registry: Registry::new(limits), ..State::default() });
        let manager = Arc::new(Self { runtime, rules, journal, state });
        if let Some(journal) = &manager.journal {
            for record in journal.records()? {
                manager.undo(record)?;
            }
        }
        for source in sources {
            tokio::spawn(Arc::clone(&manager).scan(source.clone()));
        }
        Ok(manager)
    }

    /// Reads each guest that `sources` name once, and changes nothing. Each outcome comes with the
    /// name of its guest, or of the source that could not be listed.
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
            let listed = match listed {
                Ok(listed) => listed,
                Err(error) => {
                    outcomes.push((source.to_string(), Err(error)));
                    continue;
                }
            };
            for (endpoint, given) in listed {
                let name = Name::from_any(&given, 0);
                let rule = rule_for(rules, &given);
                if rule.exclude {
                    continue;
                }
                let about = name.to_string();
                let read = async move {
                    let found = find(&endpoint)
                        .await?
                        .context("its guest has not been started, or runs under ebb")?;
                    let vmm = endpoint.kind();
                    let tracker = ChangeTracker::new(None, record(endpoint, &found.process));
                    ManagedGuest::new(name, vmm, rule, found.process, tracker)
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

    /// The guests of ebb that are outside the runtime folder.
    pub fn registered(&self) -> Vec<Arc<RegisteredGuest>> {
        self.state.lock().registry.guests().values().cloned().collect()
    }

    /// The one of those that has this name on the host.
    pub fn registered_as(&self, name: &Name) -> Option<Arc<RegisteredGuest>> {
        self.state.lock().registry.guests().get(name).cloned()
    }

    /// Undoes every change, and gives the guests up. What cannot be undone in time stays recorded.
    pub async fn stop(&self) -> anyhow::Result<()> {
        let deadline = Instant::now() + UNDO_TIMEOUT;
        let guests = || self.state.lock().by_pid.clone().into_values();
        self.state.lock().is_stopping = true;
        self.state.lock().registry = Registry::default();
        guests().for_each(|guest| guest.request(|requests| requests.is_withdrawn = true));
        let changed = || {
            guests()
                .filter(|guest| guest.tracker.get() != Changes::default())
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

    /// Starts to undo the changes in a record that an earlier service has left.
    fn undo(self: &Arc<Self>, record: Record) -> anyhow::Result<()> {
        let pid = record.pid;
        let endpoint = record.endpoint.clone();
        let process =
            VmmProcess::open(pid).ok().filter(|process| process.start_time == record.start_time);
        let tracker = ChangeTracker::new(self.journal.clone(), record);
        let Some(process) = process else {
            return tracker.restore_cgroup_and_forget();
        };
        let Some(endpoint) = endpoint else {
            return tracker.set_oom_score(None).and(tracker.restore_cgroup_and_forget());
        };
        let client = endpoint.client(pid);
        tracing::info!("undoing what an earlier service has changed in the guest of process {pid}");
        let guest = Arc::new(ManagedGuest::new(
            Name::from_any(&format!("process-{pid}"), 0),
            endpoint.kind(),
            Rule::default(),
            process,
            tracker,
        ));
        guest.requests.lock().is_withdrawn = true;
        self.state.lock().by_pid.insert(pid, Arc::clone(&guest));
        let manager = Arc::clone(self);
        tokio::spawn(async move { manager.run_guest(&guest, client).await });
        Ok(())
    }

    /// Runs a guest's task to its end, and then forgets the guest.
    async fn run_guest(&self, guest: &Arc<ManagedGuest>, client: Box<dyn VmmClient>) {
        guest_task::run(guest, client).await;
        let mut state = self.state.lock();
        state.by_pid.remove(&guest.process.pid);
        state.guests.retain(|_, other| !Arc::ptr_eq(other, guest));
    }

    /// Lists the endpoints of `source` again and again, and starts a task for each new one.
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
                            tokio::spawn(Arc::clone(&self).watch_endpoint(
                                endpoint.clone(),
                                name,
                                is_listed,
                            ));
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

    /// Manages each guest that appears at `endpoint`, under the name that it is `given` there. A
    /// guest that has been adopted is managed for as long as it runs, even if its endpoint is no
    /// longer listed.
    async fn watch_endpoint(
        self: Arc<Self>,
        endpoint: Endpoint,
        given: String,
        is_listed: watch::Receiver<()>,
    ) {
        let plain = Name::from_any(&given, 0);
        if rule_for(&self.rules, &given).exclude {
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
                        self.run_guest(&guest, found.client).await;
                        pause = SCAN_PERIOD;
                    }
                }
                Ok(None) => pause = MAX_WAIT_PERIOD.min(pause * 2),
                Err(error) if error.is::<Stale>() => pause = SCAN_PERIOD,
                // A VMM that is starting or ending can fail once, so the first failure gets no
                // warning.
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

    /// Registers a guest under a name that is free. Returns `None` if the service is stopping, or
    /// if the process is managed already, as when it has two sockets.
    fn adopt(
        &self,
        endpoint: &Endpoint,
        given: &str,
        process: VmmProcess,
    ) -> Option<Arc<ManagedGuest>> {
        let mut state = self.state.lock();
        if state.is_stopping || state.by_pid.contains_key(&process.pid) {
            return None;
        }
        let is_free = |name: &Name| {
            !state.guests.contains_key(name)
                && self.runtime.socket(name).symlink_metadata().is_err()
        };
        let name = (0..).map(|taken| Name::from_any(given, taken)).find(is_free)?;
        let rule = rule_for(&self.rules, given);
        let tracker = ChangeTracker::new(self.journal.clone(), record(endpoint.clone(), &process));
        let guest =
            Arc::new(ManagedGuest::new(name.clone(), endpoint.kind(), rule, process, tracker));
        state.by_pid.insert(guest.process.pid, Arc::clone(&guest));
        state.guests.insert(name, Arc::clone(&guest));
        Some(guest)
    }
}

/// The rule for a guest, which may match the name that it was given or ebb's form of that name.
fn rule_for(rules: &Rules, given: &str) -> Rule {
    rules.find(&[given, &Name::from_any(given, 0).to_string()])
}

/// The record of a guest in which nothing has been changed yet.
fn record(endpoint: Endpoint, process: &VmmProcess) -> Record {
    Record {
        endpoint: Some(endpoint),
        pid: process.pid,
        start_time: process.start_time,
        changes: Changes::default(),
    }
}

/// Reads the VMM at `endpoint` for the first time. Returns `None` if it has no guest to manage.
async fn find(endpoint: &Endpoint) -> anyhow::Result<Option<Found>> {
    let process = VmmProcess::open(endpoint.pid()?)?;
    let mut client = endpoint.client(process.pid);
    let Some(reading) = with_timeout(client.read()).await? else { return Ok(None) };
    ensure!(reading.size <= MAX_GUEST_SIZE, "it claims a size of over 4 TiB");
    Ok(Some(Found { process, client, reading }))
}

impl Discovery for Arc<Manager> {
    fn guests(&self) -> Vec<Name> {
        let mut names = self.runtime.guests();
        let mut state = self.state.lock();
        // A user has chosen an ebb guest's name, so a managed guest of the same name is withdrawn.
        // It is then adopted again under another name.
        for guest in names.iter().filter_map(|name| state.guests.remove(name)) {
            guest.request(|requests| requests.is_withdrawn = true);
        }
        names.extend(state.guests.keys().cloned());
        if self.runtime.is_systems() {
            let taken: BTreeSet<_> = names.iter().collect();
            state.registry.scan(&self.runtime, self.journal.as_ref(), |name| taken.contains(name));
            names.extend(state.registry.guests().keys().cloned());
        }
        names
    }

    fn connect(&self, name: &Name) -> Arc<dyn Vmm> {
        match (self.guest(name), self.registered_as(name)) {
            (Some(guest), _) => guest,
            (_, Some(guest)) => guest,
            _ => self.runtime.connect(name),
        }
    }
}
