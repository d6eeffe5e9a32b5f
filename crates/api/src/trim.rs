//! What a trim needs to know of a guest, taken from its [`Status`].

use ebb_reclaim::{Balloon, Observation, Reason};

use crate::Status;
use crate::firecracker::State;

impl Status {
    /// Whether the guest's driver has the features without which a trim is not safe, or `None` if it has no driver.
    pub fn can_trim(&self) -> Option<bool> {
        self.balloon.driver.map(|driver| driver.statistics && driver.deflate_on_oom)
    }

    /// Whether the guest can be trimmed without its balloon.
    pub fn can_trim_itself(&self) -> bool {
        self.has_init && self.balloon.driver.is_some_and(|driver| driver.reporting)
    }

    /// Why nothing can be taken from the guest at present.
    pub fn obstacle(&self) -> Option<Reason> {
        let managed = self.managed.as_ref()?;
        managed.migrating.then_some(Reason::Migrating).or(managed.pinned.then_some(Reason::Pinned))
    }

    /// Why the balloon of a running guest that has the right features must be left alone.
    pub fn balloon_obstacle(&self) -> Option<Reason> {
        self.obstacle().or(self.managed.as_ref()?.balloon_overridden.then_some(Reason::Operator))
    }

    /// The balloon of a running guest that can be trimmed.
    pub fn trimmable_balloon(&self) -> Option<Balloon> {
        let stats = self.statistics.filter(|stats| stats.available_bytes.is_some())?;
        let is_usable =
            self.can_trim()? && self.state == State::Running && self.balloon_obstacle().is_none();
        is_usable.then_some(Balloon { actual: self.balloon.actual_bytes, stats })
    }

    /// The input for a trim that an operator has asked for, to which the guest's minimum does not apply.
    pub fn for_manual_trim(&self) -> Observation {
        Observation {
            size: self.memory_bytes,
            held: self.resident_bytes.unwrap_or(0),
            swapped: self.swapped_bytes.unwrap_or(0),
            balloon: self.trimmable_balloon(),
            balloon_obstacle: self.balloon_obstacle(),
            ..Observation::default()
        }
    }
}
