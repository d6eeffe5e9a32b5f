//! The cgroup that a VMM makes for itself.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::{Cgroup, NotFound, ROOT};

/// Marks a cgroup as one that ebb made, and so may remove.
const EXTENSION: &str = "ebb";
/// A VMM's `pids.max`. It has a thread for each vCPU and device, and so at most about half as many.
pub(crate) const MAX_TASKS: u64 = 128;
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);

/// Why a guest could not be given a cgroup.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error(
        "this host has no cgroup v2 at {ROOT}; boot it with systemd.unified_cgroup_hierarchy=1, or leave --cgroup out"
    )]
    NoVersion2,
    #[error(transparent)]
    NoParent(#[from] NotFound),
    #[error(
        "{0:?} has no memory controller; write +memory to cgroup.subtree_control in each cgroup above it"
    )]
    NoController(PathBuf),
    #[error(
        "{0:?} holds other processes, so its children cannot have a memory controller; give --cgroup an empty cgroup"
    )]
    Occupied(PathBuf),
    #[error("the cgroup {0:?} is in use; give this guest another --name")]
    InUse(PathBuf),
    #[error(
        "cannot use the cgroup {0:?}: {1}; it must be delegated to this user, and ebb started from inside the delegated tree"
    )]
    Refused(PathBuf, io::Error),
}

impl Cgroup {
    /// Whether ebb or systemd removes the cgroup once its processes have ended.
    pub(crate) fn is_temporary(&self) -> bool {
        self.0
            .extension()
            .is_some_and(|end| [EXTENSION, "service", "scope"].iter().any(|it| end == *it))
    }
}

/// The cgroup `NAME.ebb`, which holds this process. On drop, the process moves back and the cgroup
/// is removed.
pub struct Own {
    cgroup: Cgroup,
    origin: Cgroup,
}

impl Own {
    /// Creates the cgroup and moves this process into it. `parent` is a path as for
    /// [`Cgroup::find`], or `.` for the current cgroup.
    pub fn enter(parent: &Path, name: &str) -> Result<Self, Error> {
        let has_version_2 = Path::new(ROOT).join("cgroup.controllers").exists();
        let origin = Cgroup::current().filter(|_| has_version_2).ok_or(Error::NoVersion2)?;
        let parent = if parent == Path::new(".") { origin.clone() } else { Cgroup::find(parent)? };
        if !lists_memory(&parent, "cgroup.controllers") {
            return Err(Error::NoController(parent.0));
        }

        let refused = |error| Error::Refused(parent.0.clone(), error);
        let cgroup = Cgroup(parent.0.join(format!("{name}.{EXTENSION}")));
        let lock = lock(&parent).map_err(refused)?;
        if lock.is_some() {
            remove_empty_children(&parent);
        } else {
            // We have claimed the guest name, so an empty cgroup of that name was left by a killed
            // VMM.
            let _ = fs::remove_dir(&cgroup.0);
        }
        fs::create_dir(&cgroup.0).map_err(|error| match error.kind() {
            io::ErrorKind::AlreadyExists => Error::InUse(cgroup.0.clone()),
            _ => refused(error),
        })?;
        let own = Self { cgroup, origin };
        // Move first: cgroup v2 cannot enable a controller for the children of a cgroup that has
        // processes.
        join(&own.cgroup).map_err(refused)?;
        if !lists_memory(&parent, "cgroup.subtree_control") {
            parent.write("cgroup.subtree_control", "+memory").map_err(|error| {
                match error.kind() {
                    io::ErrorKind::ResourceBusy => Error::Occupied(parent.0.clone()),
                    _ => refused(error),
                }
            })?;
        }
        Ok(own)
    }

    /// Like [`Self::enter`], for a VMM, whose number of tasks is limited too where the parent has the
    /// controller for that.
    pub fn enter_as_vmm(parent: &Path, name: &str) -> Result<Self, Error> {
        let own = Self::enter(parent, name)?;
        let parent = own.cgroup.ancestors().nth(1);
        let _ = parent.map(|parent| parent.write("cgroup.subtree_control", "+pids"));
        let _ = own.cgroup.set_amount("pids.max", MAX_TASKS);
        Ok(own)
    }

    /// The cgroup that was created.
    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    /// The cgroup that this process came from, and returns to on drop.
    pub fn origin(&self) -> &Cgroup {
        &self.origin
    }

    /// Removes the cgroup of a VMM that has exited, and any empty sibling that ebb created. Returns
    /// whether `gone` was created by ebb and still exists.
    pub fn sweep_beside(gone: &Cgroup) -> bool {
        if let Some(parent) = gone.ancestors().nth(1).filter(|_| is_ours(&gone.0))
            && let Ok(Some(_lock)) = lock(&parent)
        {
            remove_empty_children(&parent);
        }
        is_ours(&gone.0) && gone.0.exists()
    }
}

impl Drop for Own {
    fn drop(&mut self) {
        // If this fails, the service, the next guest or the parent's owner removes the cgroup.
        let _ = join(&self.origin).and_then(|()| fs::remove_dir(&self.cgroup.0));
    }
}

/// Whether the memory controller is in one of a cgroup's lists of controllers.
pub(crate) fn lists_memory(cgroup: &Cgroup, file: &str) -> bool {
    cgroup.read(file).is_some_and(|list| list.split_whitespace().any(|name| name == "memory"))
}

/// Moves this process into a cgroup.
fn join(cgroup: &Cgroup) -> io::Result<()> {
    cgroup.write("cgroup.procs", "0")
}

/// Locks `parent` while a child is created or removed, so that a new, still empty child is not
/// removed as abandoned. Returns `None` on timeout, which suggests that the lock's holder is
/// suspended.
fn lock(parent: &Cgroup) -> io::Result<Option<File>> {
    let folder = File::open(&parent.0)?;
    let started = Instant::now();
    while started.elapsed() < LOCK_TIMEOUT {
        match folder.try_lock() {
            Ok(()) => return Ok(Some(folder)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(5)),
        }
    }
    Ok(None)
}

fn is_ours(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION)
}

fn remove_empty_children(parent: &Cgroup) {
    let children = fs::read_dir(&parent.0).into_iter().flatten().flatten();
    for child in children.map(|entry| entry.path()).filter(|path| is_ours(path)) {
        // This fails with `EBUSY` for a cgroup that is in use.
        let _ = fs::remove_dir(child);
    }
}
