//! Finding a cgroup for a VMM whose user has named none.

use std::path::Path;

use rustix::process::geteuid;

use crate::own::lists_memory;
use crate::scope::{self, Scope};
use crate::{Cgroup, Own, ROOT};

const LIMITS: [&str; 6] =
    ["memory.max", "memory.high", "memory.swap.max", "cpu.max", "cpuset.cpus", "io.max"];

/// Why a VMM gets no cgroup of its own.
#[derive(Clone, Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Obstacle {
    #[error("this host has no cgroup v2")]
    NoVersion2,
    #[error("it would leave the systemd service that has to stop it")]
    InService,
    #[error("it would escape the {0} of the cgroup that it is in")]
    Limited(&'static str),
    #[error("systemd delegates none to this login")]
    NotDelegated,
    #[error("systemd does not delegate the memory controller")]
    NoController,
    #[error("{0}")]
    Failed(String),
}

impl Obstacle {
    /// What the user can do about it.
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::NoVersion2 => "boot it with systemd.unified_cgroup_hierarchy=1",
            Self::InService => "give that unit Delegate=memory, and ebb a --cgroup in it",
            Self::Limited(_) => "give it a --cgroup under that limit",
            Self::NotDelegated => "log in through pam_systemd, with dbus-user-session installed",
            Self::NoController => "give user@.service Delegate=memory",
            Self::Failed(_) => "try `systemd-run --user --scope`",
        }
    }
}

/// Where a VMM that this process starts, or is, can have a cgroup to itself.
pub enum Placement {
    /// In the cgroup that it is in.
    Here,
    /// In a new child of this cgroup.
    Below(Cgroup),
    /// In a new scope of the user's systemd.
    Scope,
}

/// What a VMM holds for as long as it is in its cgroup.
#[derive(Default)]
pub struct Placed {
    /// The cgroup, if the VMM has made it.
    pub own: Option<Own>,
    _scope: Option<Scope>,
}

impl From<Own> for Placed {
    fn from(own: Own) -> Self {
        Self { own: Some(own), _scope: None }
    }
}

impl Placement {
    /// Finds the place, and changes nothing.
    pub fn find() -> Result<Self, Obstacle> {
        let has_version_2 = Path::new(ROOT).join("cgroup.controllers").exists();
        let current = Cgroup::current().filter(|_| has_version_2).ok_or(Obstacle::NoVersion2)?;
        if current.holds_only(std::process::id()) {
            return Ok(Self::Here);
        }
        if current.0.extension().is_some_and(|kind| kind == "service") {
            return Err(Obstacle::InService);
        }
        let is_set = |value: String| !value.starts_with("max") && !value.trim().is_empty();
        let limit_of =
            |level: Cgroup| LIMITS.into_iter().find(|file| level.read(file).is_some_and(is_set));
        if let Some(limit) = limit_of(current.clone()) {
            return Err(Obstacle::Limited(limit));
        }
        let manager = scope::user_manager(&current).filter(|_| !geteuid().is_root());
        let has_memory = |manager: &Cgroup| lists_memory(manager, "cgroup.controllers");
        // A scope would not be under the limits of a slice that the user has made.
        let stays_under_limits = |manager: &Cgroup| {
            let mut left = current.ancestors().take_while(|level| !manager.0.starts_with(&level.0));
            left.all(|level| limit_of(level).is_none())
        };
        if manager
            .as_ref()
            .is_some_and(|manager| has_memory(manager) && stays_under_limits(manager))
        {
            return Ok(Self::Scope);
        }
        let parent = current.ancestors().nth(1).unwrap_or_else(|| current.clone());
        if lists_memory(&parent, "cgroup.subtree_control") && parent.may_write("cgroup.procs") {
            return Ok(Self::Below(parent));
        }
        Err(if manager.is_some() { Obstacle::NoController } else { Obstacle::NotDelegated })
    }

    /// Moves this process there. `name` is that of its guest.
    pub fn enter(self, name: &str) -> Result<Placed, Obstacle> {
        match self {
            Self::Here => Ok(Placed::default()),
            Self::Below(parent) => {
                let own = Own::enter_as_vmm(&parent.0, name);
                own.map(Placed::from).map_err(|error| Obstacle::Failed(error.to_string()))
            }
            Self::Scope => match Scope::enter(name) {
                Ok(scope) => Ok(Placed { own: None, _scope: Some(scope) }),
                Err(error) => {
                    Err(Obstacle::Failed(format!("systemd has made it no scope: {error}")))
                }
            },
        }
    }
}
