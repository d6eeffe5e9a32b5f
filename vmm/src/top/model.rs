//! The data behind `ebb top`: each guest's latest status and recent history.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use ebb_api::{Client, ClientError, GuestOverview, Name, RuntimeDir, ServiceState, Status};
use tokio::task::JoinHandle;
use tokio::time::timeout_at;

use crate::survey::{self, Survey};

const FIRST_OVERVIEW_WAIT: Duration = Duration::from_secs(1);

/// The longest sparkline.
pub const HISTORY: usize = 30;

/// The latest values, oldest first. `None` is unknown.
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
    fn start(&mut self, request: impl Future<Output = T> + Send + 'static) {
        self.0.get_or_insert_with(|| tokio::spawn(request));
    }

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

pub struct Model {
    survey: Survey,
    pub guests: BTreeMap<Name, Guest>,
    /// What the guests that have a figure cost together.
    pub charged: u64,
    /// `None` until the first request to it has ended.
    pub service: Option<ServiceState>,
    request: Pending<ServiceState>,
}

impl Model {
    pub fn new(runtime: RuntimeDir) -> Self {
        let (guests, request) = Default::default();
        Self { survey: Survey::new(runtime), guests, charged: 0, service: None, request }
    }

    /// Polls every guest and the service, waiting at most `wait`. Later replies are used by the
    /// next refresh.
    pub async fn refresh(&mut self, wait: Duration) -> io::Result<()> {
        let runtime = self.survey.runtime().clone();
        let deadline = Instant::now() + wait;
        let mut names = runtime.names()?;
        self.request.start(async move { Client::overview(&runtime).await });
        // On a host with many guests, the first overview says which of them need not be asked.
        let patience = if self.service.is_none() {
            deadline.max(Instant::now() + FIRST_OVERVIEW_WAIT)
        } else {
            deadline
        };
        self.service = self.request.reply(patience).await.or(self.service.take());
        let deadline = Instant::now() + wait;
        let known = match &self.service {
            Some(ServiceState::Running(host)) => survey::from_service(host),
            _ => BTreeMap::new(),
        };
        names.extend(known.iter().filter(|(_, guest)| guest.managed).map(|(name, _)| name.clone()));
        names.sort();
        names.dedup();
        self.guests.retain(|name, _| names.binary_search(name).is_ok());
        for name in &names {
            let guest = self.guests.entry(name.clone()).or_default();
            match known.get(name) {
                Some(known) => {
                    (guest.is_unresponsive, guest.status, guest.request) =
                        (known.status.is_none(), known.status.clone(), Pending::default())
                }
                None => guest.request.start(self.survey.status(name.clone())),
            }
        }
        let overviews: BTreeMap<_, _> = match &self.service {
            Some(ServiceState::Running(host)) => {
                host.guests.iter().map(|guest| (&guest.name, guest)).collect()
            }
            _ => BTreeMap::new(),
        };

        for name in names {
            let Some(guest) = self.guests.get_mut(&name) else { continue };
            match guest.request.reply(deadline).await {
                Some(Err(error)) if error.is_gone() => {
                    self.guests.remove(&name);
                    continue;
                }
                Some(reply) => (guest.is_unresponsive, guest.status) = (reply.is_err(), reply.ok()),
                None => {}
            }
            guest.overview = overviews.get(&name.to_string()).copied().cloned();

            guest
                .working_set
                .push(guest.overview.as_ref().map(|overview| overview.working_set_bytes));
            guest
                .refaults
                .push(guest.overview.as_ref().map(|overview| overview.refaults_per_second));
        }
        let asked = self.guests.iter().filter(|(name, _)| !known.contains_key(name));
        let (mut charges, total) = self
            .survey
            .charges(asked.filter_map(|(name, guest)| Some((name, guest.status.as_ref()?))));
        charges
            .extend(known.iter().filter_map(|(name, guest)| Some((name.clone(), guest.charge?))));
        self.charged = match &self.service {
            Some(ServiceState::Running(host)) if !known.is_empty() => host.charged_bytes,
            _ => total,
        };
        for (name, guest) in &mut self.guests {
            guest.charged.push(charges.get(name).map(|charge| charge.charged_bytes));
        }
        Ok(())
    }
}
