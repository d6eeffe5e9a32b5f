//! Where the API may use the files that a request names, once the guest runs.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use ebb_machine::MachineConfig;
use rustix::io::Errno;

/// The variable with further folders for `ebb firecracker`. An orchestrator chooses the flags, but
/// passes its environment on.
const FOLDERS_VARIABLE: &str = "EBB_API_FOLDERS";
/// Where a service starts, and where Firecracker's socket is by default. These hold much that is not
/// the VMM's, except in a jail.
const SYSTEM_FOLDERS: [&str; 2] = ["/", "/run"];

/// What Landlock leaves to the API's threads.
pub enum Reach {
    /// The files that the guest has started with.
    OwnFiles,
    /// Those, and all that is in or below these folders.
    Folders(Vec<PathBuf>),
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
        // A drive that is a block device says nothing about where files are kept.
        let drives = machine.disks.iter().map(|disk| &*disk.path).filter(|path| path.is_file());
        let files = drives.chain(snapshot.iter().copied());
        let targets = files.clone().filter_map(|file| folder_of(&file.canonicalize().ok()?));
        let places =
            sockets.iter().filter_map(|socket| folder_of(socket)).chain(std::env::current_dir());
        let is_own = |folder: &PathBuf| {
            is_jailed || SYSTEM_FOLDERS.iter().all(|other| folder != Path::new(other))
        };
        let added = std::env::var_os(FOLDERS_VARIABLE).unwrap_or_default();
        let added = std::env::split_paths(&added)
            .filter(|path| !path.as_os_str().is_empty())
            .filter_map(|path| {
                let warn = |error: &_| tracing::warn!("{FOLDERS_VARIABLE} names {path:?}: {error}");
                path.canonicalize().inspect_err(warn).ok()
            });
        let mut folders: Vec<_> = files
            .filter_map(folder_of)
            .chain(targets)
            .chain(places.filter(is_own))
            .chain(added)
            .collect();
        folders.sort();
        folders.dedup();
        Self::Folders(folders)
    }

    pub(super) fn folders(&self) -> &[PathBuf] {
        if let Self::Folders(folders) = self { folders } else { &[] }
    }

    /// Adds the likely cause to the error of a request that names a file.
    pub fn explain(&self, error: anyhow::Error) -> anyhow::Error {
        let is_denied = format!("{error:#}").contains(&Errno::ACCESS.to_string());
        match self {
            Self::OwnFiles => anyhow!(
                "{error:#} (a confined guest of `ebb run` can open only the images that it started with)"
            ),
            Self::Folders(folders) if is_denied => anyhow!(
                "{error:#} (once its guest runs, the VMM can use only the files in {folders:?}; start it with \
                 more folders in {FOLDERS_VARIABLE})"
            ),
            _ => error,
        }
    }
}

fn folder_of(file: &Path) -> Option<PathBuf> {
    file.with_file_name(".").canonicalize().ok()
}
