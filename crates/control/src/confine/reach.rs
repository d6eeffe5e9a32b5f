//! Where the API may use the files that a request names, once the guest runs.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::anyhow;
use ebb_machine::MachineConfig;
use rustix::io::Errno;

/// The variable with further folders for `ebb firecracker`. An orchestrator chooses the flags, but
/// passes its environment on.
const FOLDERS_VARIABLE: &str = "EBB_API_FOLDERS";
/// Where a service starts, and where Firecracker's socket is by default. Like the user's home, these
/// hold much that is not the VMM's, except in a jail.
const SYSTEM_FOLDERS: [&str; 2] = ["/", "/run"];

/// What Landlock leaves to the API's threads.
pub enum Reach {
    /// The files that the guest has started with.
    OwnFiles,
    /// Those, and all that is in or below these folders.
    Folders {
        /// Where the API may also create and replace files.
        writable: BTreeSet<PathBuf>,
        /// Where it may only read them.
        readable: BTreeSet<PathBuf>,
    },
    /// The VMM is not confined.
    Anywhere,
}

impl Reach {
    /// The folders in which a client of `ebb firecracker` has shown that it keeps the guest's files:
    /// those of its drives, of the `snapshot` that it has loaded and of its `sockets`, and the working
    /// directory. The operator can add others.
    pub fn of_client(
        machine: &MachineConfig,
        snapshot: &[&Path],
        sockets: &[&Path],
        is_jailed: bool,
    ) -> Self {
        let home = std::env::home_dir().and_then(|home| home.canonicalize().ok());
        let is_own = |folder: &PathBuf| {
            let mut others = SYSTEM_FOLDERS.iter().map(Path::new).chain(home.as_deref());
            is_jailed || others.all(|other| folder != other)
        };
        let drives = |are_read_only| {
            let disks = machine.disks.iter().filter(move |disk| disk.is_read_only == are_read_only);
            // A drive that is a block device says nothing about where files are kept.
            disks.map(|disk| &*disk.path).filter(|path| path.is_file())
        };
        let added = std::env::var_os(FOLDERS_VARIABLE).unwrap_or_default();
        let added = std::env::split_paths(&added).filter(|path| !path.as_os_str().is_empty());
        let added = added.filter_map(|path| {
            let warn = |error: &_| tracing::warn!("{FOLDERS_VARIABLE} names {path:?}: {error}");
            path.canonicalize().inspect_err(warn).ok()
        });
        let files = drives(false).chain(snapshot.iter().chain(sockets).copied());
        let shown = files.flat_map(folders_of).chain(std::env::current_dir());
        Self::Folders {
            writable: shown.filter(is_own).chain(added).collect(),
            readable: drives(true).flat_map(folders_of).filter(is_own).collect(),
        }
    }

    /// Adds the likely cause to the error of a request that names a file.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let is_denied = format!("{error:#}").contains(&Errno::ACCESS.to_string());
        match self {
            Self::OwnFiles => anyhow!(
                "{error:#} (a confined guest of `ebb run` can open only the images that it started with)"
            ),
            Self::Folders { writable, .. } if is_denied => anyhow!(
                "{error:#} (once its guest runs, the VMM can write only to the files in {writable:?}, and can \
                 also read those beside its read-only drives; start it with more folders in {FOLDERS_VARIABLE})"
            ),
            _ => error,
        }
    }
}

/// The folder that a file is in, and that of its target if it is a link.
fn folders_of(file: &Path) -> impl Iterator<Item = PathBuf> {
    let paths = [Some(file.into()), file.canonicalize().ok()].into_iter().flatten();
    paths.filter_map(|path: PathBuf| path.with_file_name(".").canonicalize().ok())
}
