//! Claiming a guest's name by binding its socket.
//!
//! A name is in use while a socket is bound to its entry in the runtime folder. Binding is atomic,
//! so taking a free name needs no lock. Removing a stale entry does: of two processes that have
//! both found it stale, the second could otherwise remove the socket that the first has put in its
//! place.

use std::fs::{self, File, Permissions, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use ebb_api::{Name, RuntimeDir, USERS_SOCKET, socket};
use ebb_machine::devices::vsock;

const BACKLOG: i32 = 128;
/// The lock is normally held for microseconds, so a timeout means that its holder is suspended.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const RUNTIME_REMEDY: &str = "set EBB_RUNTIME_DIR to a folder that this user can write";

/// Who may connect to a socket.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    /// The socket's owner, and also its group if the folder is setgid and group-writable, as the
    /// packaged runtime folder is.
    Private,
    /// Whoever the umask allows, as with Firecracker.
    ByUmask,
    /// Every user.
    Public,
}

/// A listening Unix socket whose path this process owns. Dropping this removes the socket, and any
/// symlink to it in the runtime folder.
pub struct SocketClaim {
    /// The socket's path, followed by that of the symlink if there is one.
    paths: Vec<PathBuf>,
    /// Keeps the socket bound until its path is unlinked, so that no other process replaces it as
    /// stale.
    listener: UnixListener,
    /// See [`socket::owner_lock_offset`]. POSIX drops the lock when the process closes any
    /// descriptor of the folder, so a VMM must not open the folder again.
    _owner_lock: Option<File>,
}

impl SocketClaim {
    /// Claims a guest's name. With `api_socket`, the socket is bound at that path, and the name's
    /// entry in the runtime folder is a symlink to it.
    pub(crate) fn new(
        runtime: &RuntimeDir,
        name: &Name,
        api_socket: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let entry = runtime.socket(name);
        let name_in_use =
            || anyhow!("a guest named {name} is running already; give this one another --name");
        ensure!(remove_stale(runtime.path(), &entry, LOCK_TIMEOUT)?, name_in_use());
        let mut claim = match api_socket {
            None => {
                Self::listen(&entry, RUNTIME_REMEDY, Access::Private)?.ok_or_else(name_in_use)?
            }
            Some(path) => Self::listen_at_custom_path(runtime, path)?,
        };
        if !is_same_file(&entry, &claim.paths[0]) {
            match symlink(&claim.paths[0], &entry) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => bail!(name_in_use()),
                Err(error) => bail!("cannot make the link {entry:?}: {error}; {RUNTIME_REMEDY}"),
                Ok(()) => claim.paths.push(entry.clone()),
            }
        }
        // The guest can run without the lock, but `ebb stop` may then fail to find the PID of a
        // stopped VMM.
        claim._owner_lock = lock_as_owner(runtime, &entry).ok();
        Ok(claim)
    }

    /// Claims a guest's name, or returns `None` if the name is in use.
    pub(crate) fn if_free(runtime: &RuntimeDir, name: &Name) -> anyhow::Result<Option<Self>> {
        let entry = runtime.socket(name);
        remove_stale(runtime.path(), &entry, LOCK_TIMEOUT)?;
        let claim = Self::listen(&entry, RUNTIME_REMEDY, Access::Private)?;
        Ok(claim.map(|mut claim| {
            claim._owner_lock = lock_as_owner(runtime, &entry).ok();
            claim
        }))
    }

    /// Listens on `path`, with no entry in the runtime folder. `setting` is the flag or field in
    /// which the user gave the path, for error messages.
    pub(crate) fn at(path: &Path, setting: &str, access: Access) -> anyhow::Result<Self> {
        ensure!(path.file_name().is_some(), "{setting} needs the path of a socket");
        remove_stale(&path.with_file_name("."), path, LOCK_TIMEOUT)?;
        let remedy = format!("give {setting} a path in a folder that this user can write");
        Self::listen(path, &remedy, access)?.with_context(|| {
            format!("something is listening on {path:?} already; give {setting} another path")
        })
    }

    /// Moves a socket that [`Self::at`] has made to `path`, unless it is there already.
    pub(crate) fn move_to(
        &mut self,
        path: &Path,
        setting: &str,
        access: Access,
    ) -> anyhow::Result<()> {
        if !is_same_file(&self.paths[0], path) {
            let mut old = std::mem::replace(self, Self::at(path, setting, access)?);
            // If something has removed the old socket, the new one may have taken its path.
            // Dropping `old` must not unlink that.
            old.paths.retain(|old| !is_same_file(old, path));
        }
        Ok(())
    }

    /// Makes the host's side of a vsock device, which listens on this socket. A connection from the
    /// guest goes to this socket's path with `_PORT` appended.
    pub(crate) fn vsock_host(&self) -> io::Result<vsock::Host> {
        let stem = self.paths[0].clone().into_os_string();
        let connect = move |port: u32| {
            let mut path = stem.clone();
            path.push(format!("_{port}"));
            Ok(socket::connect(path.as_ref())?)
        };
        Ok(vsock::Host { listener: Some(self.listener()?), connect: Box::new(connect) })
    }

    /// Claims the runtime folder for `ebb host`.
    pub fn for_host(runtime: &RuntimeDir) -> anyhow::Result<Self> {
        let path = runtime.host_socket();
        remove_stale(runtime.path(), &path, LOCK_TIMEOUT)?;
        Self::listen(&path, RUNTIME_REMEDY, Access::Private)?.with_context(|| format!(
            "`ebb host` is running already for {:?}; stop it, or set EBB_RUNTIME_DIR to another folder",
            runtime.path()
        ))
    }

    /// Claims the socket on which root's service answers every user.
    pub fn for_users() -> anyhow::Result<Self> {
        let path = Path::new(USERS_SOCKET);
        let folder = path.with_file_name("");
        fs::create_dir_all(&folder)
            .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o755)))
            .with_context(|| format!("cannot make the folder {folder:?}"))?;
        remove_stale(&folder, path, LOCK_TIMEOUT)?;
        let claim = Self::listen(path, "let the service write to that folder", Access::Public)?;
        claim.with_context(|| format!("something is listening on {path:?} already"))
    }

    /// Where the socket is.
    pub(crate) fn path(&self) -> &Path {
        &self.paths[0]
    }

    /// Duplicates the descriptor of the listening socket.
    pub fn listener(&self) -> io::Result<UnixListener> {
        self.listener.try_clone()
    }

    /// Listens on the path of `--api-sock`.
    fn listen_at_custom_path(runtime: &RuntimeDir, path: &Path) -> anyhow::Result<Self> {
        let absolute =
            std::path::absolute(path).context("--api-sock needs the path of a socket")?;
        // Remove stale symlinks to this path, or a killed guest's name would resolve to this guest.
        for link in runtime.names()?.iter().map(|name| runtime.socket(name)) {
            if is_same_file(&link, path)
                || fs::read_link(&link).is_ok_and(|target| target == absolute)
            {
                remove_stale(runtime.path(), &link, LOCK_TIMEOUT)?;
            }
        }
        remove_stale(runtime.path(), path, LOCK_TIMEOUT)?;
        let claim = Self::listen(
            path,
            "give --api-sock a path in a folder that this user can write",
            Access::Private,
        )?;
        let mut claim = claim.with_context(|| {
            format!("something is listening on {path:?} already; give --api-sock another path")
        })?;
        claim.paths = vec![absolute];
        Ok(claim)
    }

    /// Binds and listens on `path`. Returns `None` if the path is in use.
    ///
    /// Permissions are set before `listen`, so nobody can connect early.
    fn listen(path: &Path, remedy: &str, access: Access) -> anyhow::Result<Option<Self>> {
        let listen = || {
            let listener = UnixListener::from(socket::bind(path)?);
            let claim = Self { paths: vec![path.into()], listener, _owner_lock: None };
            match access {
                Access::Private => {
                    fs::set_permissions(path, Permissions::from_mode(private_mode(path)?))?
                }
                Access::ByUmask => {}
                Access::Public => fs::set_permissions(path, Permissions::from_mode(0o666))?,
            }
            rustix::net::listen(&claim.listener, BACKLOG)?;
            io::Result::Ok(claim)
        };
        match listen() {
            Ok(claim) => Ok(Some(claim)),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => Ok(None),
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => bail!(
                "{path:?} is over the limit of {} bytes for a socket; give it a shorter file name",
                socket::MAX_ADDRESS_BYTES
            ),
            Err(error) => bail!("cannot make the socket {path:?}: {error}; {remedy}"),
        }
    }
}

/// The mode that gives a file at `path` the access of [`Access::Private`].
pub(crate) fn private_mode(path: &Path) -> io::Result<u32> {
    let folder = fs::metadata(path.with_file_name("."))?.mode();
    let shared = libc::S_ISGID | libc::S_IWGRP;
    Ok(if folder & shared == shared { 0o660 } else { 0o600 })
}

impl Drop for SocketClaim {
    fn drop(&mut self) {
        for path in self.paths.iter().rev() {
            // If this fails, the next guest or `ebb ls` removes the stale entry.
            let _ = fs::remove_file(path);
        }
    }
}

/// Removes the entry that a killed VMM left behind, if that can be done without waiting.
pub fn remove_if_stale(runtime: &RuntimeDir, name: &Name) {
    // This can fail if the entry belongs to another user, or is not a socket.
    let _ = remove_stale(runtime.path(), &runtime.socket(name), Duration::ZERO);
}

/// Removes `path` if it is a stale socket or a symlink to one, under the lock of `folder`. Returns
/// whether the path is free.
fn remove_stale(folder: &Path, path: &Path, timeout: Duration) -> anyhow::Result<bool> {
    let inode = || fs::symlink_metadata(path).map(|found| found.ino()).ok();
    let is_bound = || socket::is_bound(path).with_context(|| format!("cannot use {path:?}"));
    if fs::metadata(path).is_ok_and(|found| !found.file_type().is_socket()) {
        bail!("{path:?} is in the way, and is not a socket; move it, or choose another path");
    }
    if inode().is_none() {
        return Ok(true);
    }
    if is_bound()? {
        return Ok(false);
    }
    let _lock = lock_folder(folder, timeout)?;
    // Another process may replace the socket at any time, so check that it is still the inode that
    // was probed.
    let probed = inode();
    if is_bound()? || inode() != probed {
        return Ok(inode().is_none());
    }
    match probed.map_or(Ok(()), |_| fs::remove_file(path)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => bail!(
            "a killed guest has left the socket {path:?}, which cannot be removed: {error}; remove it as its \
             owner, or use another folder"
        ),
        _ => Ok(true),
    }
}

/// Takes an exclusive `flock` on a folder, which lasts until the returned file is closed.
fn lock_folder(path: &Path, timeout: Duration) -> anyhow::Result<File> {
    let started = Instant::now();
    let unusable = |error| {
        anyhow!(
            "cannot use {path:?}: {error}; join its group, or set EBB_RUNTIME_DIR to another folder"
        )
    };
    let folder = File::open(path).map_err(unusable)?;
    loop {
        match folder.try_lock() {
            Ok(()) => return Ok(folder),
            Err(TryLockError::Error(error)) => return Err(unusable(error)),
            Err(TryLockError::WouldBlock) => ensure!(
                started.elapsed() < timeout,
                "cannot replace a killed guest's socket, because another process holds the lock on {path:?}; \
                 resume or end any suspended ebb command, or use another --name"
            ),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// Takes the one-byte POSIX lock by which other processes find the PID of the socket's owner.
fn lock_as_owner(runtime: &RuntimeDir, entry: &Path) -> anyhow::Result<File> {
    let folder = File::open(runtime.path())?;
    let offset = socket::owner_lock_offset(entry)?;
    let byte = libc::flock {
        l_type: libc::F_RDLCK.try_into()?,
        l_whence: 0,
        l_start: offset.try_into()?,
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: `F_SETLK` only reads the `flock` that it is given, which outlives the call.
    ensure!(unsafe { libc::fcntl(folder.as_raw_fd(), libc::F_SETLK, &raw const byte) } == 0);
    Ok(folder)
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let id = |path| fs::metadata(path).map(|found| (found.dev(), found.ino())).ok();
    id(one).is_some_and(|one| Some(one) == id(other))
}
