//! The folders and files that a guest is given.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use rustix::fs::{FileType, Mode, OFlags, open};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::host::{HostFile, Identity, Status};
use crate::limits::MAX_OPEN_FILES;
use crate::owners::Owners;
use crate::waits::LockWaits;

/// A folder or a regular file of the host, to be shared with a guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// The path on the host. Symbolic links in it are followed once, when the volume is opened.
    pub host: PathBuf,
    /// The path at which the guest mounts it.
    pub guest: PathBuf,
    /// Whether the server refuses every change.
    pub is_read_only: bool,
}

/// The root of an open volume.
pub struct Root {
    pub fd: Arc<OwnedFd>,
    pub status: Status,
    pub is_read_only: bool,
    /// The roots of the read-only volumes that the guest mounts inside this one. A guest can get
    /// under a mount, so their files are read-only through this volume too.
    pub read_only_inside: Vec<Identity>,
}

/// A guest's volumes, opened and ready to be served.
pub struct Volumes {
    pub(crate) roots: Vec<Root>,
    pub(crate) owners: Owners,
    pub(crate) max_open_files: usize,
    lock_waits: Arc<LockWaits>,
}

impl Volumes {
    /// Opens the volumes, and raises the process's limit on open files to its hard limit. Call this
    /// before the process is confined.
    pub fn open(volumes: &[Volume]) -> anyhow::Result<Self> {
        let roots = volumes.iter().map(|volume| {
            open_root(volume).with_context(|| format!("cannot share {}", volume.host.display()))
        });
        let mut roots: Vec<_> = roots.collect::<anyhow::Result<_>>()?;
        for (index, Volume { guest, .. }) in volumes.iter().enumerate() {
            let inside = volumes.iter().zip(&roots).filter(|(other, _)| {
                other.is_read_only && other.guest != *guest && other.guest.starts_with(guest)
            });
            let own = roots[index].status.identity();
            let inside = inside.map(|(_, root)| root.status.identity());
            roots[index].read_only_inside = inside.filter(|&identity| identity != own).collect();
        }
        Ok(Self {
            roots,
            owners: Owners::of_this_process().context("cannot read the VMM's groups")?,
            max_open_files: MAX_OPEN_FILES.min(raise_descriptor_limit() / 4),
            lock_waits: Arc::new(LockWaits::new().context("cannot create an eventfd")?),
        })
    }

    /// The guest's threads that wait for a lock on a shared file.
    pub fn lock_waits(&self) -> Arc<LockWaits> {
        Arc::clone(&self.lock_waits)
    }
}

pub(crate) fn open_root(volume: &Volume) -> anyhow::Result<Root> {
    let root = open(&volume.host, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
        .and_then(|fd| HostFile::new(fd.into()))
        .map_err(io::Error::from)?;
    ensure!(
        matches!(root.status.kind(), FileType::Directory | FileType::RegularFile),
        "it is neither a folder nor a regular file"
    );
    ensure!(!root.is_in_procfs()?, "it is in procfs, which would give the guest the VMM's memory");
    if root.status.kind().is_dir() {
        HostFile::find(&root.fd, b".").map_err(io::Error::from).context("cannot enter it")?;
    }
    let HostFile { fd, status } = root;
    Ok(Root { fd, status, is_read_only: volume.is_read_only, read_only_inside: Vec::new() })
}

/// Returns the limit that is then in force.
fn raise_descriptor_limit() -> usize {
    let maximum = getrlimit(Resource::Nofile).maximum;
    // If this fails, the lower limit is the one that is read below.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    let limit = getrlimit(Resource::Nofile).current;
    limit.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX)
}
