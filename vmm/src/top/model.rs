//! What `ebb top` knows, and has seen lately.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use ebb_api::{Client, ClientError, Name, Overview, RuntimeDir, Status, Watched};
use tokio::task::JoinHandle;
use tokio::time::timeout_at;

/// The longest sparkline.
pub const HISTORY: usize = 30;
/// How long a refresh waits for answers. A later one is used by the next.
const PATIENCE: Duration = Duration::from_millis(300);
/// A monitor that has taken longer than this is shown as silent.
const SILENCE: Duration = Duration::from_secs(3);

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
struct Pending<T>(Option<(JoinHandle<T>, Instant)>);

impl<T> Default for Pending<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T: Send + 'static> Pending<T> {
    fn ask(&mut self, request: impl Future<Output = T> + Send + 'static) {
        self.0.get_or_insert_with(|| (tokio::spawn(request), Instant::now()));
    }

    async fn answer(&mut self, deadline: Instant) -> Option<T> {
        let answer = timeout_at(deadline.into(), &mut self.0.as_mut()?.0).await.ok()?;
        self.0 = None;
        answer.ok()
    }

    fn is_overdue(&self) -> bool {
        self.0.as_ref().is_some_and(|(_, asked)| asked.elapsed() > SILENCE)
    }
}

#[derive(Default)]
pub struct Guest {
    /// `None` if its monitor does not answer.
    pub status: Option<Status>,
    /// `None` without the service.
    pub watched: Option<Watched>,
    pub resident: History,
    pub working_set: History,
    /// Pages a second.
    pub refaults: History,
    request: Pending<Result<Status, ClientError>>,
}

pub struct Model {
    runtime: RuntimeDir,
    pub guests: BTreeMap<Name, Guest>,
    pub overview: Option<Overview>,
    request: Pending<Option<Overview>>,
}

impl Model {
    pub fn new(runtime: RuntimeDir) -> Self {
        let (guests, request) = Default::default();
        Self { runtime, guests, overview: None, request }
    }

    pub async fn refresh(&mut self) -> io::Result<()> {
        let (names, now) = (self.runtime.names()?, Instant::now());
        self.guests.retain(|name, _| names.binary_search(name).is_ok());
        for name in &names {
            let client = Client::new(&self.runtime, name.clone());
            self.guests
                .entry(name.clone())
                .or_default()
                .request
                .ask(async move { client.status().await });
        }
        let runtime = self.runtime.clone();
        self.request.ask(async move { Client::overview(&runtime).await });
        match self.request.answer(now + PATIENCE).await {
            None if !self.request.is_overdue() => {}
            answer => self.overview = answer.flatten(),
        }

        for name in names {
            let Some(guest) = self.guests.get_mut(&name) else { continue };
            match guest.request.answer(now + PATIENCE).await {
                Some(Err(ClientError::NotRunning(_))) => {
                    self.guests.remove(&name);
                    continue;
                }
                None if !guest.request.is_overdue() => {}
                answer => guest.status = answer.and_then(Result::ok),
            }
            let (name, mut all) =
                (name.to_string(), self.overview.iter().flat_map(|host| &host.guests));
            guest.watched = all.find(|other| other.name == name).cloned();
            guest.resident.push(guest.status.as_ref().and_then(|status| status.resident_bytes));
            guest.working_set.push(guest.watched.as_ref().map(|watched| watched.working_set_bytes));
            guest.refaults.push(guest.watched.as_ref().map(|watched| watched.refaults_per_second));
        }
        Ok(())
    }
}
