//! Claiming a guest's name, by way of its socket.
//!
//! A name is in use while something listens on its socket. Whoever makes or removes a socket holds a
//! lock on the runtime folder, so a socket that is just being made is never taken for a stale one.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use ebb_api::{Name, RuntimeDir};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

const BACKLOG: i32 = 128;

/// The socket, and the link to it if it is not in the runtime folder. Dropping this removes them.
pub struct Claim {
    paths: Vec<PathBuf>,
    /// Keeps the socket alive until it is gone from the folder, so that it is still ours to remove.
    listener: UnixListener,
}

impl Claim {
    pub fn new(
        runtime: &RuntimeDir,
        name: &Name,
        elsewhere: Option<&Path>,
    ) -> anyhow::Result<Self> {
        let _lock = lock(runtime)?;
        let entry = runtime.socket(name);
        ensure!(
            clear(&entry)?,
            "a guest named {name} is running already; give this one another --name"
        );
        if elsewhere.is_some() {
            // The link of a killed guest that had the same path would otherwise lead to this one.
            clear_all(runtime)?;
        }
        let path = elsewhere.map_or(Ok(entry.clone()), std::path::absolute)?;
        ensure!(
            clear(&path)?,
            "something is listening on {path:?} already; give --api-sock another path"
        );

        let listener = listen(&path).map_err(|error| {
            anyhow!("cannot make the socket {path:?}: {error}; check its folder")
        })?;
        let mut claim = Self { paths: vec![path.clone()], listener };
        if fs::symlink_metadata(&entry).is_err() {
            symlink(&path, &entry).with_context(|| format!("cannot make the link {entry:?}"))?;
            claim.paths.push(entry);
        }
        Ok(claim)
    }

    /// Claims the runtime folder for `ebb host`.
    pub fn for_host(runtime: &RuntimeDir) -> anyhow::Result<Self> {
        let (_lock, path) = (lock(runtime)?, runtime.host_socket());
        ensure!(
            clear(&path)?,
            "`ebb host` is running already for {:?}; stop it, or set EBB_RUNTIME_DIR to another folder",
            runtime.path()
        );
        let listener = listen(&path).with_context(|| format!("cannot make the socket {path:?}"))?;
        Ok(Self { paths: vec![path], listener })
    }

    pub fn listener(&self) -> io::Result<UnixListener> {
        self.listener.try_clone()
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        for path in self.paths.iter().rev() {
            // What is left behind is cleared by the next guest or listing.
            let _ = fs::remove_file(path);
        }
    }
}

/// Removes what killed monitors left behind.
pub fn sweep(runtime: &RuntimeDir) -> anyhow::Result<()> {
    let _lock = lock(runtime)?;
    clear_all(runtime)
}

fn clear_all(runtime: &RuntimeDir) -> anyhow::Result<()> {
    for name in runtime.names()? {
        // It may not be ours to remove, or not be a socket.
        let _ = clear(&runtime.socket(&name));
    }
    Ok(())
}

fn lock(runtime: &RuntimeDir) -> anyhow::Result<File> {
    let folder = File::open(runtime.path()).and_then(|folder| folder.lock().map(|()| folder));
    folder.map_err(|error| {
        anyhow!(
            "cannot use {:?}: {error}; join its group, or set EBB_RUNTIME_DIR to another folder",
            runtime.path()
        )
    })
}

fn new_socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?)
}

/// Removes a stale socket, or a link to one. Returns `false` if it is in use.
fn clear(path: &Path) -> anyhow::Result<bool> {
    let address = SocketAddrUnix::new(path).map_err(|_| {
        anyhow!("{path:?} is over the limit of 107 bytes for a socket; use a shorter EBB_RUNTIME_DIR or --api-sock")
    })?;
    if fs::metadata(path).is_ok_and(|found| !found.file_type().is_socket()) {
        bail!("{path:?} is in the way, and is not a socket; move it, or choose another path");
    }
    match net::connect(new_socket()?, &address) {
        Err(Errno::CONNREFUSED | Errno::NOENT) => match fs::remove_file(path) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                Err(error).with_context(|| format!("cannot remove the stale socket {path:?}"))
            }
            _ => Ok(true),
        },
        // It is alive, though perhaps stopped or somebody else's.
        Ok(()) | Err(Errno::AGAIN | Errno::ACCESS) => Ok(false),
        Err(error) => Err(error).with_context(|| format!("cannot use {path:?}")),
    }
}

/// Nobody can connect before it listens, and by then it is private: to its owner, and also to the
/// group of a folder that is set up for sharing, as the packaged one is.
fn listen(path: &Path) -> io::Result<UnixListener> {
    let socket = new_socket()?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    let folder = fs::metadata(path.parent().unwrap_or(path))?.permissions().mode();
    let is_shared = folder & (libc::S_ISGID | libc::S_IWGRP) == libc::S_ISGID | libc::S_IWGRP;
    fs::set_permissions(path, Permissions::from_mode(if is_shared { 0o660 } else { 0o600 }))?;
    net::listen(&socket, BACKLOG)?;
    Ok(socket.into())
}
