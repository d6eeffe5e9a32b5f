//! What a trim needs to know of a guest, taken from its [`Status`].

use ebb_reclaim::{Balloon, Reason};
use ebb_stats::GuestStats;

use crate::firecracker::State;
use crate::{BalloonStatus, Status};

impl Status {
    /// Whether ebb's init can trim the guest without the balloon. The init only frees memory, so
    /// the driver must report free pages for the host to gain it.
    pub fn can_trim_itself(&self) -> bool {
        self.has_init && self.balloon.driver.is_some_and(|driver| driver.reporting)
    }

    /// Why nothing can be taken from the guest at present.
    pub fn obstacle(&self) -> Option<Reason> {
        let managed = self.managed.as_ref()?;
        managed.migrating.then_some(Reason::Migrating).or(managed.pinned.then_some(Reason::Pinned))
    }

    /// Why the balloon must be left alone, even if the guest is running and its driver has the
    /// features that a trim needs.
    pub fn balloon_obstacle(&self) -> Option<Reason> {
        self.obstacle().or(self.managed.as_ref()?.balloon_overridden.then_some(Reason::Operator))
    }

    /// The balloon of a running guest that can be trimmed, or why there is none.
    pub fn trimmable_balloon(&self) -> Result<Balloon, Reason> {
        if let Some(reason) = self.balloon_obstacle() {
            return Err(reason);
        }
        let stats = self.statistics.filter(|_| self.state == State::Running);
        self.balloon.for_trim(self.memory_bytes, stats)
    }
}

impl BalloonStatus {
    /// Whether the guest's driver has the features without which a trim is not safe, or `None` if
    /// it has no driver.
    pub fn can_trim(&self) -> Option<bool> {
        self.driver.map(|driver| driver.statistics && driver.deflate_on_oom)
    }

    /// What a trim needs to know, given the guest's size and its statistics, or why it cannot be
    /// trimmed.
    pub fn for_trim(&self, size: u64, stats: Option<GuestStats>) -> Result<Balloon, Reason> {
        if self.can_trim() != Some(true) {
            return Err(Reason::NoBalloon);
        }
        let stats =
            stats.filter(|stats| stats.available_bytes.is_some()).ok_or(Reason::Unresponsive)?;
        Ok(Balloon { size, actual: self.actual_bytes, stats })
    }
}
