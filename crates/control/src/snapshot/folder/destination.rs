//! The folder that a save replaces. The new one is filled beside it, and the two are then swapped in one step.

use std::ffi::OsStr;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ebb_files::{Lock, TEMPORARY_SUFFIX, Verifier, sync_folder_of};
use ebb_machine::devices::is_image_in_use;

use super::{IMAGE, MEMORY, STATE, disk_name};
use crate::snapshot::write::{create_private, exchange, lock, partial};
use crate::snapshot::{Check, Snapshot, open_image};

/// A folder that no other save can write to. What has its partial name is removed on drop: an unfinished snapshot,
/// or after the swap the earlier one.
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

    /// Whether `path` leads to a file in the folder.
    pub fn contains(&self, path: &Path) -> bool {
        path.canonicalize().is_ok_and(|path| path.starts_with(&self.folder))
    }

    /// What is in the folder will be deleted, so that must be a snapshot as it was written, and nothing else.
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
                    let disk = earlier.images().find(|image| image.path == name)?;
                    disk.verify(&open_image(&path, false).ok()?, &path, Check::Strict).ok()
                };
                name == STATE
                    || name == MEMORY
                    || name == IMAGE && earlier.has_init
                    || is_unchanged_disk().is_some()
            });
            ensure!(
                is_part,
                "{folder:?} holds {name:?}, which is no part of a snapshot or has changed since; remove the folder, or choose a new or empty one"
            );
        }
        Ok(())
    }

    /// A file for [`Self::add`].
    pub fn unnamed_file(&self) -> anyhow::Result<File> {
        let parent = self.partial.with_file_name("");
        ebb_files::unnamed_file(&parent).with_context(|| format!("cannot write to {parent:?}"))
    }

    /// Gives a file that is whole its name in the new folder. Returns the file that has the name.
    pub fn add(&self, name: &str, file: File) -> anyhow::Result<File> {
        create_folder(&self.partial)?;
        ebb_files::give_name(file, &self.partial.join(name))
            .with_context(|| format!("cannot write {name} to {:?}", self.folder))
    }

    /// Adds the state file, and puts the new folder in the place of the old.
    pub fn publish(self, state: &[u8]) -> anyhow::Result<()> {
        let folder = &self.folder;
        let unwritten = || format!("cannot write to {folder:?}");
        let write_state = || {
            let path = self.partial.join(STATE);
            let mut file = create_private(&path)?;
            file.write_all(state)?;
            file.sync_all()?;
            sync_folder_of(&path)
        };
        write_state().with_context(unwritten)?;

        // The save may have taken minutes.
        self.check_replaceable()?;
        if let Some(disk) =
            disk_names().map(|name| folder.join(name)).find(|it| is_image_in_use(it))
        {
            anyhow::bail!("a guest uses {disk:?}, which would be replaced; choose another folder");
        }
        match exchange(&self.partial, folder) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                fs::rename(&self.partial, folder).with_context(|| {
                    format!("cannot replace {folder:?}, because its file system cannot swap two folders; choose a new folder")
                })?;
            }
            outcome => outcome.with_context(unwritten)?,
        }
        sync_folder_of(folder).with_context(unwritten)
    }

    /// This removes only what a save writes.
    fn remove_partial(&self) {
        let is_ours = |name: &OsStr| {
            [STATE, MEMORY, IMAGE].iter().any(|part| name == *part)
                || disk_names().any(|part| name == &*part)
                || name.as_encoded_bytes().ends_with(TEMPORARY_SUFFIX.as_bytes())
        };
        // The cache and other snapshots may have links to the same image.
        let image = self.partial.join(IMAGE);
        if let Ok(file) = File::open(&image) {
            let _ = Verifier::User.across_link_change(&file, || fs::remove_file(&image));
        }
        let entries = fs::read_dir(&self.partial).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| is_ours(&entry.file_name())) {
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

fn disk_names() -> impl Iterator<Item = String> {
    (0..ebb_machine::MAX_DEVICES).map(disk_name)
}

fn create_folder(path: &Path) -> anyhow::Result<()> {
    let outcome = DirBuilder::new().recursive(true).mode(0o700).create(path);
    outcome.with_context(|| format!("cannot create {path:?}"))
}
