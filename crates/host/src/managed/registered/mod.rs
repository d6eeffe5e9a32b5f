//! The guests of ebb that are not in the service's runtime folder: those of other users, and those in
//! jails and containers. Root's service finds them by their [`registration`].

mod guest;
mod users;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ebb_api::{Client, Name, RuntimeDir, registration};

pub use self::guest::RegisteredGuest;
pub use self::users::{UserLimit, UserLimits};
use super::journal::Journal;

/// A process is looked at in each of its first scans, and from then on in one of this many. Most VMMs
/// start their guest at once, and most processes are not VMMs.
const SCANS_PER_LOOK: u32 = 10;
/// These two bound the descriptors, the time and the lines of log that one user can cost the service.
const MAX_GUESTS_PER_USER: u32 = 4096;
const MAX_NEW_PER_SCAN: u32 = 64;

#[derive(Default)]
pub(super) struct Registry {
    guests: BTreeMap<Name, Arc<RegisteredGuest>>,
    /// How many scans each process has been in, or `None` if the service has its guest.
    processes: BTreeMap<u32, Option<u32>>,
    limits: Arc<UserLimits>,
}

impl Registry {
    pub fn new(limits: UserLimits) -> Self {
        Self { limits: Arc::new(limits), ..Self::default() }
    }

    pub fn guests(&self) -> &BTreeMap<Name, Arc<RegisteredGuest>> {
        &self.guests
    }

    /// Brings the guests up to date. A guest gets no name that `is_taken`, and gives up one that has
    /// been taken since, to be found again under another.
    pub fn scan(
        &mut self,
        runtime: &RuntimeDir,
        journal: Option<&Arc<Journal>>,
        is_taken: impl Fn(&Name) -> bool,
    ) {
        let has_ended = |guest: &RegisteredGuest| {
            registration::name_of(guest.pid).as_ref() != Some(&guest.own_name)
        };
        for (_, guest) in
            self.guests.extract_if(.., |name, guest| is_taken(name) || has_ended(guest))
        {
            guest.is_withdrawn.store(true, Relaxed);
            self.processes.remove(&guest.pid);
        }
        let Ok(entries) = std::fs::read_dir("/proc") else { return };
        let mut room = BTreeMap::new();
        for guest in self.guests.values() {
            *room.entry(guest.uid).or_insert(MAX_GUESTS_PER_USER) -= 1;
        }
        let earlier = std::mem::take(&mut self.processes);
        for pid in entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()) {
            let mut scans = earlier.get(&pid).copied().unwrap_or(Some(0));
            if scans
                .is_some_and(|scans| scans < SCANS_PER_LOOK || scans.is_multiple_of(SCANS_PER_LOOK))
                && let Some(own_name) = registration::name_of(pid)
            {
                let in_folder = Client::new(runtime, own_name.clone()).pid().ok().flatten();
                if in_folder == Some(pid.cast_signed())
                    || self.adopt(pid, &own_name, journal, &is_taken, &mut room).is_some()
                {
                    scans = None;
                }
            }
            self.processes.insert(pid, scans.map(|scans| scans.wrapping_add(1)));
        }
    }

    /// `room` has how many more guests each user may have. Returns `None` if this one has to wait, or
    /// has ended.
    fn adopt(
        &mut self,
        pid: u32,
        own_name: &Name,
        journal: Option<&Arc<Journal>>,
        is_taken: impl Fn(&Name) -> bool,
        room: &mut BTreeMap<u32, u32>,
    ) -> Option<()> {
        let name_for = |uid| {
            let room = room.entry(uid).or_insert(MAX_GUESTS_PER_USER);
            *room = MAX_NEW_PER_SCAN.min(*room).checked_sub(1)?;
            let user = users::label(uid);
            let mut names = (0..).map(|taken| own_name.of_user(&user, taken));
            names.find(|name| !is_taken(name) && !self.guests.contains_key(name))
        };
        let limits = Arc::clone(&self.limits);
        let guest =
            RegisteredGuest::open(pid, own_name.clone(), name_for, limits, journal.cloned())?;
        self.guests.insert(guest.name().clone(), Arc::new(guest));
        Some(())
    }
}
