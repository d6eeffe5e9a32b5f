//! The folder that a save replaces. The new one is filled beside it, and the two are then swapped in one step.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ebb_files::{Lock, TEMPORARY_SUFFIX, Verifier, is_image_in_use, sync_folder_of};

use super::{MEMORY, STATE, is_disk_name};
use crate::images::CACHED_IMAGES;
use crate::read::{Check, open_image};
use crate::write::{create_private, exchange, lock, partial};
use crate::{ImageRole, Snapshot};

/// A folder that is locked against other saves. The folder at its partial name is removed on drop.
/// That is an unfinished snapshot, or after the swap the earlier snapshot.
pub struct Destination {
    folder: PathBuf,
    partial: PathBuf,
    _lock: Lock,
}

impl Destination {
    pub fn claim(folder: &Path) -> anyhow::Result<Self> {
        let folder = folder.canonicalize().or_else(|_| std::path::absolute(folder))?;
        ensure!(
            std::env::current_dir().ok().as_ref() != Some(&folder),
            "{folder:?} is the working directory, which would be replaced; name a folder in it"
        );
        let partial = partial(&folder)?;
        create_folder(&partial.with_file_name(""))?;
        let device = |path: &Path| path.metadata().map(|found| found.dev()).ok();
        ensure!(
            device(&folder).is_none_or(|own| Some(own) == device(&partial.with_file_name(""))),
            "{folder:?} is a mount point or a subvolume, which cannot be replaced; name a folder in it"
        );
        let destination = Self { _lock: lock(&folder)?, folder, partial };
        destination.remove_partial();
        destination.check_replaceable()?;
        Ok(destination)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The context for an error in writing the new folder.
    pub fn cannot_write(&self) -> String {
        format!("cannot write to {:?}", self.folder)
    }

    /// Whether `path` leads to a file in the folder.
    pub fn contains(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| path.starts_with(&self.folder))
    }

    /// The folder's contents will be deleted, so they must be an unchanged snapshot and nothing else.
    fn check_replaceable(&self) -> anyhow::Result<()> {
        let folder = &self.folder;
        let entries = match fs::read_dir(folder) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            entries => entries.with_context(|| format!("cannot use {folder:?}"))?,
        };
        let earlier =
            Snapshot::read(&folder.join(STATE)).ok().filter(|earlier| earlier.is_in_folder);
        for entry in entries {
            let name = entry?.file_name();
            let path = folder.join(&name);
            let is_part = earlier.as_ref().is_some_and(|earlier| {
                let is_unchanged_disk = || {
                    let (_, disk) = earlier.images().find(|(_, image)| image.path == name)?;
                    disk.verify(&open_image(&path, false).ok()?, &path, Check::Strict).ok()
                };
                name == STATE
                    || name == MEMORY
                    || earlier
                        .images()
                        .any(|(role, _)| matches!(role, ImageRole::Cached(own) if name == own))
                    || is_unchanged_disk().is_some()
            });
            ensure!(
                is_part,
                "{folder:?} holds {name:?}, which is no part of a snapshot or has changed since; remove the folder, or choose a new or empty one"
            );
        }
        Ok(())
    }

    /// Creates a file with no name, for [`Self::add`].
    pub fn unnamed_file(&self) -> anyhow::Result<File> {
        let parent = self.partial.with_file_name("");
        ebb_files::unnamed_file(&parent).with_context(|| format!("cannot write to {parent:?}"))
    }

    /// Gives a file that is whole its name in the new folder. Returns the file that has the name.
    pub fn add(&self, name: &str, file: File) -> anyhow::Result<File> {
        create_folder(&self.partial)?;
        ebb_files::link_into_place(file, &self.partial.join(name))
            .with_context(|| format!("cannot write {name} to {:?}", self.folder))
    }

    /// Adds the state file, and puts the new folder in the place of the old.
    pub fn publish(self, state: &[u8]) -> anyhow::Result<()> {
        let folder = &self.folder;
        let cannot_write = || self.cannot_write();
        let write_state = || {
            let path = self.partial.join(STATE);
            let mut file = create_private(&path)?;
            file.write_all(state)?;
            file.sync_all()?;
            sync_folder_of(&path)
        };
        write_state().with_context(cannot_write)?;

        // The save may have taken minutes, in which the old folder can have changed.
        self.check_replaceable()?;
        let disks = entries_of(folder).filter(|entry| is_disk_name(&entry.file_name()));
        if let Some(disk) = disks.map(|entry| entry.path()).find(|path| is_image_in_use(path)) {
            anyhow::bail!("a guest uses {disk:?}, which would be replaced; choose another folder");
        }
        match exchange(&self.partial, folder) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                fs::rename(&self.partial, folder).with_context(|| {
                    format!("cannot replace {folder:?}, because its file system cannot swap two folders; choose a new folder")
                })?;
            }
            outcome => outcome.with_context(cannot_write)?,
        }
        sync_folder_of(folder).with_context(cannot_write)
    }

    /// Removes the folder at the partial name, but no file in it that a save would not have written.
    fn remove_partial(&self) {
        let is_ours = |name: &OsStr| {
            [STATE, MEMORY].iter().chain(&CACHED_IMAGES).any(|part| name == *part)
                || is_disk_name(name)
                || name.as_encoded_bytes().ends_with(TEMPORARY_SUFFIX.as_bytes())
        };
        // Removing a hard link changes the image's ctime. The cache and other snapshots that link to
        // it would then have to read it again, unless the verifier is told.
        for image in CACHED_IMAGES.map(|name| self.partial.join(name)) {
            let Ok(file) = File::open(&image) else { continue };
            let _ = Verifier::User.across_link_change(&file, || fs::remove_file(&image));
        }
        for entry in entries_of(&self.partial).filter(|entry| is_ours(&entry.file_name())) {
            let _ = fs::remove_file(entry.path());
        }
        let _ = fs::remove_dir(&self.partial);
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        self.remove_partial();
    }
}

/// The entries of a folder, as far as they can be read.
fn entries_of(folder: &Path) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn create_folder(path: &Path) -> anyhow::Result<()> {
    let outcome = DirBuilder::new().recursive(true).mode(0o700).create(path);
    outcome.with_context(|| format!("cannot create {path:?}"))
}
