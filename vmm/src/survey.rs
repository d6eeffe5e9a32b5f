//! Asking every guest on the host for its status, however many there are.

use std::collections::BTreeMap;
use std::sync::Arc;

use ebb_api::{Charge, Client, ClientError, GuestOverview, Name, Overview, RuntimeDir, Status};
use ebb_host::Charges;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Semaphore;

/// Descriptors that the command keeps for itself.
const RESERVED_FILES: u64 = 16;
/// With more requests in flight, some could time out on a busy host.
const MAX_IN_FLIGHT: u64 = 256;

/// With more guests than this, those that sleep are not woken for their figures if `ebb host` has some.
const MANY_GUESTS: usize = 64;

/// The guests whose figures are taken from the service's last poll, and not asked for.
pub fn from_service(host: &Overview) -> BTreeMap<Name, &GuestOverview> {
    let is_asleep = |guest: &GuestOverview| guest.activity == "sleeping" && guest.status.is_some();
    let guests = host
        .guests
        .iter()
        .filter(|guest| guest.managed || host.guests.len() > MANY_GUESTS && is_asleep(guest));
    guests.filter_map(|guest| Some((guest.name.parse().ok()?, guest))).collect()
}

/// Raises the limit on open files as far as is allowed, and returns it.
pub fn raise_file_limit() -> u64 {
    let most = getrlimit(Resource::Nofile).maximum;
    // If this fails, the old limit stays in force.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

pub struct Survey {
    runtime: RuntimeDir,
    in_flight: Arc<Semaphore>,
}

impl Survey {
    pub fn new(runtime: RuntimeDir) -> Self {
        let permits =
            raise_file_limit().saturating_sub(RESERVED_FILES).div_ceil(2).clamp(1, MAX_IN_FLIGHT);
        Self { runtime, in_flight: Arc::new(Semaphore::new(permits.try_into().unwrap_or(1))) }
    }

    pub fn runtime(&self) -> &RuntimeDir {
        &self.runtime
    }

    /// What each of these guests costs, where this user can see its process, and what they cost together.
    pub fn charges<'a>(
        &self,
        guests: impl Iterator<Item = (&'a Name, &'a Status)>,
    ) -> (BTreeMap<Name, Charge>, u64) {
        let measure = |(name, status): (&Name, &'a Status)| {
            let pid = Client::new(&self.runtime, name.clone()).pid().ok()??;
            Some((name.clone(), (ebb_host::usage_of(pid.try_into().ok()?)?, &status.images[..])))
        };
        let (names, usage): (Vec<_>, Vec<_>) = guests.filter_map(measure).unzip();
        let charges = Charges::new(&usage, ebb_host::pool());
        (names.into_iter().zip(charges.guests).collect(), charges.total)
    }

    /// The present status of a guest that the service manages, if it can be had.
    pub fn managed_status(&self, name: Name) -> impl Future<Output = Option<Status>> + use<> {
        let runtime = self.runtime.clone();
        async move { Client::find(&runtime, name).await.status().await.ok() }
    }

    /// Requests a guest's status once a concurrency slot is free. The timeout starts only then.
    pub fn status(&self, name: Name) -> impl Future<Output = Result<Status, ClientError>> + use<> {
        let client = Client::new(&self.runtime, name);
        let in_flight = Arc::clone(&self.in_flight);
        async move {
            let _permit = in_flight.acquire().await;
            client.status().await
        }
    }
}
