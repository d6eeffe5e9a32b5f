//! The job's PID namespace, whose first process is the main command, as in a container.
//!
//! The kernel treats PID 1 specially in two ways, and few commands are written for either. It drops
//! the signals for which PID 1 has no handler, which `signals` makes up for. It also makes PID 1
//! the parent of every orphan, which `orphans` makes up for.

pub mod idle;
mod inject;
pub mod orphans;
pub mod signals;

use rustix::fd::AsFd;
use rustix::io::Result;
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use rustix::thread::{ThreadNameSpaceType, move_into_thread_name_spaces};

use crate::process;

/// Where in the job's PID namespace a new process goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// It creates the namespace, and is PID 1.
    First,
    /// It joins the namespace that this process leads.
    Beside(Pid),
}

/// Like [`process::fork`], but the child is in the job's PID namespace.
pub fn fork(place: Place) -> Result<Option<Pid>> {
    match place {
        Place::First => process::fork_into_new_pid_namespace(),
        Place::Beside(leader) => {
            let leader = pidfd_open(leader, PidfdFlags::empty())?;
            move_into_thread_name_spaces(leader.as_fd(), ThreadNameSpaceType::PROCESS_ID)?;
            process::fork()
        }
    }
}

/// Replaces `/proc` with that of the caller's PID namespace.
pub fn mount_proc() -> Result<()> {
    unmount("/proc", UnmountFlags::DETACH)?;
    mount("proc", "/proc", "proc", MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, c"")
}
