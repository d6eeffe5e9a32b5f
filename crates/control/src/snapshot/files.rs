//! Writing a snapshot's two files whole or not at all, and opening them again.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use ebb_machine::Saved;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::Snapshot;
use super::format::{TRAILER_BYTES, trailer};
use crate::Vm;

/// Enough for the ledger of a 1 TiB guest with a scattered balloon.
pub const MAX_STATE_BYTES: u64 = 256 << 20;

/// Where a file or a folder is written before it takes the name `path`.
pub fn partial(path: &Path) -> anyhow::Result<PathBuf> {
    let name = path.file_name().with_context(|| format!("{path:?} does not end in a name"))?;
    Ok(path.with_file_name(OsString::from_iter([".".as_ref(), name, ".partial".as_ref()])))
}

/// Creates a file that only its owner can read.
pub fn create_private(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
}

pub fn sync_folder_of(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}

/// Gives `new` the name `path`. What was there takes the name of `new`, if the file system can do that.
pub fn exchange(new: &Path, path: &Path) -> io::Result<()> {
    renameat_with(CWD, new, CWD, path, RenameFlags::EXCHANGE).or_else(|_| fs::rename(new, path))
}

/// A file under its partial name. Whatever has that name is removed on drop.
struct Partial(File, PathBuf);

impl Partial {
    fn create(path: &Path) -> anyhow::Result<Self> {
        ensure!(
            path.metadata().map_or(true, |found| found.is_file()),
            "{path:?} is in the way, and is not a regular file; choose another path"
        );
        let partial = partial(path)?;
        let _ = fs::remove_file(&partial);
        let file =
            create_private(&partial).with_context(|| format!("cannot create {partial:?}"))?;
        Ok(Self(file, partial))
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.1);
    }
}

/// Saves a paused VM. Files that are at these paths are replaced and never written to, so their clones run on.
pub fn create(vm: &Vm, state_path: &Path, memory_path: &Path) -> anyhow::Result<()> {
    ensure!(!vm.machine.is_running(), "the guest is running; pause it first");
    // A kill between the last two steps below has left the earlier memory file under its partial name.
    let leftover = partial(memory_path)?;
    if leftover.exists()
        && Snapshot::read(state_path).is_ok_and(|earlier| earlier.open_memory(&leftover).is_ok())
    {
        fs::rename(&leftover, memory_path)
            .with_context(|| format!("cannot rename {leftover:?}"))?;
    }
    let (mut state, memory) = (Partial::create(state_path)?, Partial::create(memory_path)?);
    // Creating the second would have unlinked the first.
    ensure!(state.0.metadata()?.nlink() > 0, "the two files need different paths");
    let unwritten =
        |path: &Path, error| io::Error::other(format!("cannot write {path:?}: {error}"));
    let write = |offset, bytes: &[u8]| {
        memory.0.write_all_at(bytes, offset).map_err(|error| unwritten(memory_path, error))
    };
    let bytes = Snapshot::take(vm, write)?.encode()?;
    memory.0.sync_all().map_err(|error| unwritten(memory_path, error))?;
    state
        .0
        .write_all(&bytes)
        .and_then(|()| state.0.sync_all())
        .map_err(|error| unwritten(state_path, error))?;

    // Until the state file has been replaced too, `open` finds the earlier memory file under the partial name.
    exchange(&memory.1, memory_path).map_err(|error| unwritten(memory_path, error))?;
    if let Err(error) = sync_folder_of(memory_path).and_then(|()| fs::rename(&state.1, state_path))
    {
        let _ = exchange(&memory.1, memory_path);
        return Err(unwritten(state_path, error).into());
    }
    Ok(sync_folder_of(state_path).map_err(|error| unwritten(state_path, error))?)
}

fn open_regular(path: &Path) -> anyhow::Result<File> {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let file = file.map_err(|error| anyhow!("{error}; check the path and its permissions"))?;
    ensure!(file.metadata()?.is_file(), "it is not a regular file; check the path");
    Ok(file)
}

impl Snapshot {
    /// Reads a state file.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let read = || {
            let mut bytes = Vec::new();
            let mut file = open_regular(path)?;
            // This fails early if the path is that of the memory file.
            (&mut file).take(8).read_to_end(&mut bytes)?;
            let rest = if bytes.starts_with(b"EBB") { MAX_STATE_BYTES } else { 8 };
            file.take(rest).read_to_end(&mut bytes)?;
            Self::decode(&bytes)
        };
        read().with_context(|| format!("cannot use the state file {path:?}"))
    }

    /// Opens the memory file that belongs to it.
    pub fn with_memory(&self, path: &Path, catches_up: bool) -> anyhow::Result<Saved> {
        let memory = self
            .open_memory(path)
            .or_else(|error| self.open_memory(&partial(path)?).map_err(|_| error));
        let memory = memory.with_context(|| format!("cannot use the memory file {path:?}"))?;
        Ok(Saved { state: self.machine.clone(), memory, catches_up })
    }

    fn open_memory(&self, path: &Path) -> anyhow::Result<File> {
        let (file, size, mut found) =
            (open_regular(path)?, self.config.memory.size, [0; TRAILER_BYTES]);
        let (length, expected) = (file.metadata()?.len(), size + TRAILER_BYTES as u64);
        ensure!(
            length >= expected,
            "it is truncated or from another snapshot, with {length} of {expected} bytes; use the one that was written with the state file"
        );
        file.read_exact_at(&mut found, size)?;
        ensure!(
            trailer(self.id) == found,
            "it is from another snapshot; use the one that was written with the state file"
        );
        Ok(file)
    }
}
