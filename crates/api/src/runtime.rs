//! The runtime folder, which holds the API sockets.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

use crate::Name;

/// Root's runtime folder.
const SYSTEM_FOLDER: &str = "/run/ebb";
/// The socket on which root's service tells each user about that user's guests.
pub const USERS_SOCKET: &str = "/run/ebb-host/users.sock";

/// The folder in which each running guest has `NAME.sock`.
#[derive(Clone)]
pub struct RuntimeDir(PathBuf);

impl RuntimeDir {
    /// Opens the runtime folder, and creates it if it is missing. The folder is `$EBB_RUNTIME_DIR`,
    /// else `/run/ebb` for root, else `$XDG_RUNTIME_DIR/ebb`, else a private folder under the
    /// temporary one.
    pub fn open() -> io::Result<Self> {
        Self::find(true)
    }

    /// Like [`Self::open`], but returns `None` if the folder is missing or cannot be used.
    pub fn existing() -> Option<Self> {
        Self::find(false).ok()
    }

    fn find(creates_it: bool) -> io::Result<Self> {
        let variable =
            |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user = geteuid();
        let chosen = variable("EBB_RUNTIME_DIR")
            .or_else(|| user.is_root().then(|| SYSTEM_FOLDER.into()))
            .or_else(|| Some(variable("XDG_RUNTIME_DIR")?.join("ebb")));
        let is_in_shared_place = chosen.is_none();
        let path =
            chosen.unwrap_or_else(|| std::env::temp_dir().join(format!("ebb-{}", user.as_raw())));

        let prepare = || {
            if creates_it {
                DirBuilder::new().recursive(true).mode(0o700).create(&path)?;
            }
            // In a shared temporary folder, another user could have created this path first.
            let found = fs::symlink_metadata(&path)?;
            let is_private =
                found.is_dir() && found.uid() == user.as_raw() && found.mode() & 0o077 == 0;
            if is_in_shared_place && !is_private {
                return Err(io::Error::other("it is not private to this user"));
            }
            std::path::absolute(&path).map(Self)
        };
        prepare().map_err(|error| {
            let message = format!(
                "cannot keep sockets in {path:?}: {error}; set EBB_RUNTIME_DIR to another folder"
            );
            io::Error::new(error.kind(), message)
        })
    }

    /// Whether this process is root's, and this is root's usual folder. A service with that is the
    /// one for the whole host.
    pub fn is_systems(&self) -> bool {
        geteuid().is_root() && self.0 == Path::new(SYSTEM_FOLDER)
    }

    /// The folder's path.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The path of a guest's socket, or of a symlink to it.
    pub fn socket(&self, name: &Name) -> PathBuf {
        self.0.join(format!("{name}.sock"))
    }

    /// The path of a guest's log.
    pub fn log(&self, name: &Name) -> PathBuf {
        self.0.join(format!("{name}.ebb-log"))
    }

    /// The path of the record of how a guest has ended.
    pub fn record(&self, name: &Name) -> PathBuf {
        self.0.join(format!("{name}.ebb-record"))
    }

    /// The path of the socket of `ebb host`. It cannot collide with a guest's name.
    pub fn host_socket(&self) -> PathBuf {
        self.0.join("_host.sock")
    }

    /// The names that have a socket, sorted. A socket may be stale.
    pub fn names(&self) -> io::Result<Vec<Name>> {
        self.names_with(".sock")
    }

    /// The names that have a [record](Self::record), sorted.
    pub fn recorded_names(&self) -> io::Result<Vec<Name>> {
        self.names_with(".ebb-record")
    }

    fn names_with(&self, suffix: &str) -> io::Result<Vec<Name>> {
        let files = fs::read_dir(&self.0).map_err(|error| {
            let message = format!(
                "cannot list the guests in {:?}: {error}; join its group, or set EBB_RUNTIME_DIR to another folder",
                self.0
            );
            io::Error::new(error.kind(), message)
        })?;
        let files = files.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        let mut names: Vec<_> =
            files.filter_map(|file| file.strip_suffix(suffix)?.parse().ok()).collect();
        names.sort();
        Ok(names)
    }
}
