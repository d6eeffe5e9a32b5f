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
use ebb_files::{Contents, is_image_in_use, sync_folder_of};

use crate::format::DeviceId;
use crate::read::{Check, open_image};
use crate::write::{self, MemoryWriter, create_private, partial};
use crate::{Opened, Snapshot, Validate};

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

    /// Swaps the file at the partial name with the one at the final name. A second call undoes that.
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

/// The device and inode of a path's folder, and its name in that folder. These are the same however
/// the path is spelled.
fn identity(path: &Path) -> anyhow::Result<(u64, u64, Option<&OsStr>)> {
    let folder = path.with_file_name(".").metadata();
    let folder = folder.with_context(|| format!("cannot create {path:?}"))?;
    Ok((folder.dev(), folder.ino(), path.file_name()))
}

/// Saves a guest. Files that are at these paths are replaced and never written to, so clones of an
/// earlier snapshot keep running.
///
/// `take` passes the parts of the memory file to its argument, and returns the state.
/// `image_contents` computes the checksum of the image that a device has open.
pub fn save(
    state_path: &Path,
    memory_path: &Path,
    take: impl FnOnce(&mut dyn FnMut(u64, &[u8]) -> io::Result<()>) -> anyhow::Result<Snapshot>,
    image_contents: impl Fn(&DeviceId) -> io::Result<Contents>,
) -> anyhow::Result<()> {
    check_replaceable(state_path)?;
    check_replaceable(memory_path)?;
    // The locks are taken in a fixed order, so that one of two concurrent saves gets both.
    let _locks = match identity(state_path)?.cmp(&identity(memory_path)?) {
        Ordering::Less => [write::lock(state_path)?, write::lock(memory_path)?],
        Ordering::Greater => [write::lock(memory_path)?, write::lock(state_path)?],
        Ordering::Equal => bail!("the two files need different paths"),
    };

    // A save that was killed between its two steps has left the valid memory file under this name.
    let leftover = partial(memory_path)?;
    if leftover.exists()
        && Snapshot::read(state_path).is_ok_and(|earlier| earlier.open_memory(&leftover).is_ok())
    {
        fs::rename(&leftover, memory_path)
            .with_context(|| format!("cannot rename {leftover:?}"))?;
    }
    let mut state = Partial::create(state_path)?;
    let memory = Partial::create(memory_path)?;
    let cannot_write = |path: &Path| format!("cannot write {path:?}");
    let mut writer = MemoryWriter::new(&memory.file);
    let mut snapshot = take(&mut |offset, bytes| {
        let outcome = writer.write(offset, bytes);
        outcome.map_err(|error| io::Error::other(format!("{}: {error}", cannot_write(memory_path))))
    })?;
    for (_, image) in snapshot.images() {
        // A client may remove a drive's file once the guest has it open, and bring a copy to the load.
        if let Ok(file) = open_image(&image.path, false) {
            write::check_guest_uses(&file, image)?;
        }
    }
    let devices: Vec<_> = snapshot.machine.config.images().map(|(device, _)| device).collect();
    for ((_, image), device) in snapshot.images_mut().zip(devices) {
        let contents = image_contents(&device)
            .map_err(|error| anyhow!("cannot read a drive or a pmem image: {error}"))?;
        image.contents = Some(contents);
    }
    memory.file.sync_all().with_context(|| cannot_write(memory_path))?;

    memory.swap_with(memory_path).with_context(|| cannot_write(memory_path))?;
    // The state file records the memory file's metadata, which the swap has changed.
    let write_state = || {
        snapshot.memory_contents = Some(Contents::of_written(&memory.file, writer.finish())?);
        state.file.write_all(&snapshot.encode()?)?;
        state.file.sync_all()?;
        sync_folder_of(memory_path)?;
        anyhow::Ok(fs::rename(&state.path, state_path)?)
    };
    if let Err(error) = write_state() {
        let _ = memory.swap_with(memory_path);
        return Err(error.context(cannot_write(state_path)));
    }
    sync_folder_of(state_path).with_context(|| cannot_write(state_path))
}

/// Opens and verifies the two files, and the images at the paths that the state file has.
pub fn open(state_path: &Path, memory_path: &Path, validate: Validate) -> anyhow::Result<Opened> {
    let (mut snapshot, memory) = Snapshot::read_with(state_path, validate, |snapshot| {
        check_disks_are_copies(snapshot, state_path)?;
        open_memory(snapshot, memory_path)
    })?;
    snapshot.verify_memory(&memory, memory_path, Check::TrustHardLinks)?;
    for (role, image) in snapshot.images_mut() {
        let file = open_image(&image.path, role.is_writable())?;
        image.fingerprint = image.verify(&file, &image.path, Check::TrustHardLinks)?;
    }
    Ok(Opened { snapshot, memory })
}

/// Refuses a load that would write to the disks in a folder of `ebb snapshot`.
fn check_disks_are_copies(snapshot: &Snapshot, state_path: &Path) -> anyhow::Result<()> {
    let disks = snapshot.images().filter(|(role, _)| snapshot.is_in_folder && role.is_writable());
    for path in disks.map(|(_, image)| &image.path) {
        let found = path.canonicalize().ok();
        ensure!(
            found.is_some() && found != state_path.with_file_name(path).canonicalize().ok(),
            "`ebb snapshot` has made it, so its disk {path:?} must first be copied to a working directory of the clone's own; or use `ebb run --restore`"
        );
    }
    Ok(())
}

/// Opens a snapshot's memory file, even if a save is just replacing it, or was killed while it did.
fn open_memory(snapshot: &Snapshot, path: &Path) -> anyhow::Result<File> {
    snapshot
        .open_memory(path)
        .or_else(|error| snapshot.open_memory(&partial(path)?).map_err(|_| error))
}
