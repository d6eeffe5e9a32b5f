//! The two files of Firecracker's routes, which are replaced together or not at all.
//!
//! Two names cannot change in one step. So the memory file is swapped first, and the earlier one stays under its
//! partial name until the state file has been replaced too. A load finds it there if the VMM was killed in between.

use std::cmp::Ordering;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use ebb_files::{Contents, Verifier, sync_folder_of};
use ebb_machine::devices::is_image_in_use;

use super::write::{self, MemoryWriter, create_private, partial};
use super::{Checksums, Snapshot, open_image};
use crate::Vm;

/// A file under its partial name. Whatever has that name is removed on drop.
struct Partial {
    file: File,
    path: PathBuf,
}

impl Partial {
    fn create(final_path: &Path) -> anyhow::Result<Self> {
        let path = partial(final_path)?;
        let _ = fs::remove_file(&path);
        let file = create_private(&path).with_context(|| format!("cannot create {path:?}"))?;
        Ok(Self { file, path })
    }

    /// Swaps what has the partial name with what has the final one. Doing it twice undoes it.
    fn swap_with(&self, final_path: &Path) -> anyhow::Result<()> {
        if self.path.symlink_metadata().is_err() {
            return Ok(fs::rename(final_path, &self.path)?);
        }
        match write::exchange(&self.path, final_path) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => {
                let earlier = write::beside(final_path, ".earlier")?;
                fs::rename(final_path, &earlier)?;
                fs::rename(&self.path, final_path)?;
                Ok(fs::rename(&earlier, &self.path)?)
            }
            outcome => Ok(outcome?),
        }
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Refuses a path whose file must not be replaced.
fn check_replaceable(path: &Path) -> anyhow::Result<()> {
    ensure!(
        path.metadata().map_or(true, |found| found.is_file()),
        "{path:?} is in the way, and is not a regular file; choose another path"
    );
    for path in [path, &partial(path)?] {
        ensure!(
            !is_image_in_use(path),
            "{path:?} is a drive or a pmem image that a guest is using; choose another path"
        );
    }
    Ok(())
}

/// The folder's device and inode, and the name in it. These are the same however a path is spelled.
fn identity(path: &Path) -> anyhow::Result<(u64, u64, Option<&OsStr>)> {
    let folder = path.with_file_name(".").metadata();
    let folder = folder.with_context(|| format!("cannot create {path:?}"))?;
    Ok((folder.dev(), folder.ino(), path.file_name()))
}

/// Saves a paused VM. Files that are at these paths are replaced and never written to, so their clones run on.
pub fn create(vm: &Vm, state_path: &Path, memory_path: &Path) -> anyhow::Result<()> {
    ensure!(!vm.machine.is_running(), "the guest is running; pause it first");
    check_replaceable(state_path)?;
    check_replaceable(memory_path)?;
    // With a fixed order, one of two saves that meet gets both locks.
    let _locks = match identity(state_path)?.cmp(&identity(memory_path)?) {
        Ordering::Less => [write::lock(state_path)?, write::lock(memory_path)?],
        Ordering::Greater => [write::lock(memory_path)?, write::lock(state_path)?],
        Ordering::Equal => bail!("the two files need different paths"),
    };

    let leftover = partial(memory_path)?;
    if leftover.exists()
        && Snapshot::read(state_path).is_ok_and(|earlier| earlier.open_memory(&leftover).is_ok())
    {
        fs::rename(&leftover, memory_path)
            .with_context(|| format!("cannot rename {leftover:?}"))?;
    }
    let mut state = Partial::create(state_path)?;
    let memory = Partial::create(memory_path)?;
    let unwritten = |path: &Path| format!("cannot write {path:?}");
    let mut writer = MemoryWriter::new(&memory.file);
    let mut snapshot = Snapshot::take(vm, |offset, bytes| {
        let outcome = writer.write(offset, bytes);
        outcome.map_err(|error| io::Error::other(format!("{}: {error}", unwritten(memory_path))))
    })?;
    for image in snapshot.images() {
        // A client may remove a drive's file once the guest has it open, and bring a copy to the load.
        if let Ok(file) = open_image(image.path, false) {
            write::check_guest_uses(&file, image.path, image.fingerprint)?;
        }
    }
    let images = vm.machine.map_images(|file| Verifier::ConfinedUser.contents(file));
    let images = images.map_err(|error| anyhow!("cannot read a drive or a pmem image: {error}"))?;
    memory.file.sync_all().with_context(|| unwritten(memory_path))?;

    memory.swap_with(memory_path).with_context(|| unwritten(memory_path))?;
    // The state file records the memory file's metadata, which the swap has changed.
    let write_state = || {
        let memory = Contents::of_written(&memory.file, writer.finish())?;
        snapshot.checksums = Some(Checksums { memory, images });
        state.file.write_all(&snapshot.encode()?)?;
        state.file.sync_all()?;
        sync_folder_of(memory_path)?;
        anyhow::Ok(fs::rename(&state.path, state_path)?)
    };
    if let Err(error) = write_state() {
        let _ = memory.swap_with(memory_path);
        return Err(error.context(unwritten(state_path)));
    }
    sync_folder_of(state_path).with_context(|| unwritten(state_path))
}

/// Opens a snapshot's memory file, even if a save is just replacing it, or was killed while it did.
pub fn open_memory(snapshot: &Snapshot, path: &Path) -> anyhow::Result<File> {
    snapshot
        .open_memory(path)
        .or_else(|error| snapshot.open_memory(&partial(path)?).map_err(|_| error))
}
