//! The data behind `ebb top`: each guest's latest status and recent history.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use ebb_api::{Client, ClientError, GuestOverview, Name, RuntimeDir, ServiceState, Status};
use tokio::task::JoinHandle;
use tokio::time::timeout_at;

use crate::survey::{self, Survey};

/// The least time that a refresh waits for the service until its first request has ended.
const FIRST_OVERVIEW_WAIT: Duration = Duration::from_secs(1);

/// How many values a history keeps, which is the width of the longest sparkline.
pub const HISTORY: usize = 30;

/// The latest values of a figure, oldest first. `None` stands for a value that was unknown.
#[derive(Default)]
pub struct History(pub VecDeque<Option<u64>>);

impl History {
    fn push(&mut self, value: Option<u64>) {
        if self.0.len() == HISTORY {
            self.0.pop_front();
        }
        self.0.push_back(value);
    }

    pub fn last(&self) -> Option<u64> {
        *self.0.back()?
    }
}

/// A request that may outlast a refresh.
struct Pending<T>(Option<JoinHandle<T>>);

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> Pending<T> {
    /// Starts the request, unless an earlier one is still pending.
    fn start(&mut self, request: impl Future<Output = T> + Send + 'static) {
        self.0.get_or_insert_with(|| tokio::spawn(request));
    }

    /// Waits for the reply until `deadline`. A request that is not answered by then stays pending.
    async fn reply(&mut self, deadline: Instant) -> Option<T> {
        let reply = timeout_at(deadline.into(), self.0.as_mut()?).await.ok()?;
        self.0 = None;
        reply.ok()
    }
}

#[derive(Default)]
pub struct Guest {
    /// `None` until the VMM first replies, and while it is unresponsive.
    pub status: Option<Status>,
    /// The last request to its VMM failed or timed out.
    pub is_unresponsive: bool,
    /// The guest's entry in the overview of `ebb host`, or `None` without the service.
    pub overview: Option<GuestOverview>,
    pub charged: History,
    pub working_set: History,
    /// Refaults, in pages per second.
    pub refaults: History,
    request: Pending<Result<Status, ClientError>>,
}

impl Guest {
    /// Records the result of a status request, which is `None` if the request has failed.
    fn set_status(&mut self, status: Option<Status>) {
        self.is_unresponsive = status.is_none();
        self.status = status;
    }
}

pub struct Model {
    survey: Survey,
    pub guests: BTreeMap<Name, Guest>,
    /// The total charge, in bytes, of the guests that could be measured.
    pub charged: u64,
    /// The state of `ebb host`, or `None` until the first request to it has ended.
    pub service: Option<ServiceState>,
    request: Pending<ServiceState>,
}

impl Model {
    pub fn new(runtime: RuntimeDir) -> Self {
        Self {
            survey: Survey::new(runtime),
            guests: BTreeMap::new(),
            charged: 0,
            service: None,
            request: Pending::default(),
        }
    }

    /// Polls the service and then every guest, and waits at most `wait` for each of those two
    /// steps. Later replies are used by the next refresh.
    pub async fn refresh(&mut self, wait: Duration) -> io::Result<()> {
        let deadline = Instant::now() + wait;
        let mut names = self.survey.runtime().names()?;
        self.poll_service(deadline).await;

        let deadline = Instant::now() + wait;
        let host = match &self.service {
            Some(ServiceState::Running(host)) => Some(host),
            _ => None,
        };
        let from_service = host.map(survey::from_service).unwrap_or_default();
        let elsewhere = from_service.iter().filter(|(_, guest)| guest.is_elsewhere());
        names.extend(elsewhere.map(|(name, _)| name.clone()));
        names.sort();
        names.dedup();
        self.guests.retain(|name, _| names.binary_search(name).is_ok());
        for name in &names {
            let guest = self.guests.entry(name.clone()).or_default();
            match from_service.get(name) {
                Some(overview) => {
                    guest.set_status(overview.status.clone());
                    guest.request = Pending::default();
                }
                None => guest.request.start(self.survey.status(name.clone())),
            }
        }

        let overviews: BTreeMap<_, _> =
            host.iter().flat_map(|host| &host.guests).map(|guest| (&guest.name, guest)).collect();
        for name in names {
            let Some(guest) = self.guests.get_mut(&name) else { continue };
            match guest.request.reply(deadline).await {
                Some(Err(error)) if error.is_gone() => {
                    self.guests.remove(&name);
                    continue;
                }
                Some(reply) => guest.set_status(reply.ok()),
                None => {}
            }
            let overview = overviews.get(&name.to_string()).copied();
            guest.working_set.push(overview.map(|overview| overview.working_set_bytes));
            guest.refaults.push(overview.map(|overview| overview.refaults_per_second));
            guest.overview = overview.cloned();
        }

        // The guests that were asked directly are measured here, and the others by the service.
        let asked = self.guests.iter().filter(|(name, _)| !from_service.contains_key(name));
        let statuses = asked.filter_map(|(name, guest)| Some((name, guest.status.as_ref()?)));
        let (mut charges, total) = self.survey.charges(statuses);
        for (name, overview) in &from_service {
            charges.insert(name.clone(), overview.charge);
        }
        self.charged = match host {
            Some(host) if !from_service.is_empty() => host.charged_bytes,
            _ => total,
        };
        for (name, guest) in &mut self.guests {
            guest.charged.push(charges.get(name).map(|charge| charge.charged_bytes));
        }
        Ok(())
    }

    /// Updates `self.service` if the service replies in time.
    async fn poll_service(&mut self, mut deadline: Instant) {
        let runtime = self.survey.runtime().clone();
        self.request.start(async move { Client::overview(&runtime).await });
        // The first overview is worth a longer wait, because on a host with many guests it says
        // which of them need not be asked.
        if self.service.is_none() {
            deadline = deadline.max(Instant::now() + FIRST_OVERVIEW_WAIT);
        }
        if let Some(state) = self.request.reply(deadline).await {
            self.service = Some(state);
        }
    }
}
