//! Asking every guest on the host for its status, however many there are.

use std::collections::BTreeMap;
use std::sync::Arc;

use ebb_api::{Charge, Client, ClientError, GuestOverview, Name, Overview, RuntimeDir, Status};
use ebb_host::Charges;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::Semaphore;

/// The number of file descriptors that are set aside for everything but status requests.
const RESERVED_FILES: u64 = 16;
/// With more requests in flight, some could time out on a busy host.
const MAX_IN_FLIGHT: u64 = 256;

/// With more guests than this, the status of a sleeping guest comes from `ebb host`, so that its
/// VMM is not woken to answer.
const MANY_GUESTS: usize = 64;

/// The guests whose status is taken from the service's last poll instead of from their VMMs: those
/// outside the runtime folder, and the sleeping ones on a host with many guests.
pub fn from_service(host: &Overview) -> BTreeMap<Name, &GuestOverview> {
    let is_asleep = |guest: &GuestOverview| guest.activity == "sleeping" && guest.status.is_some();
    let has_many = host.guests.len() > MANY_GUESTS;
    let guests =
        host.guests.iter().filter(|guest| guest.is_elsewhere() || (has_many && is_asleep(guest)));
    guests.filter_map(|guest| Some((guest.name.parse().ok()?, guest))).collect()
}

/// Raises the limit on open files as far as is allowed, and returns it.
pub fn raise_file_limit() -> u64 {
    let most = getrlimit(Resource::Nofile).maximum;
    // If this fails, the old limit stays in force.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Makes concurrent status requests, within the limit on open files.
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

    /// Measures the host memory that is charged to each guest, and returns those charges and their
    /// total in bytes. A guest is left out if this user cannot see its process.
    pub fn charges<'a>(
        &self,
        guests: impl Iterator<Item = (&'a Name, &'a Status)>,
    ) -> (BTreeMap<Name, Charge>, u64) {
        let measure = |(name, status): (&Name, &'a Status)| {
            let pid = Client::new(&self.runtime, name.clone()).pid().ok()??;
            let usage = ebb_host::usage_of(pid.try_into().ok()?)?;
            Some((name.clone(), (usage, &status.images[..])))
        };
        let (names, usage): (Vec<_>, Vec<_>) = guests.filter_map(measure).unzip();
        let charges = Charges::new(&usage, ebb_host::pool());
        (names.into_iter().zip(charges.guests).collect(), charges.total)
    }

    /// Requests the current status of another VMM's guest through `ebb host`. Any failure gives
    /// `None`.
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
