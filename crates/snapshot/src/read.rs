//! Opening a snapshot's files, and verifying them.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use ebb_files::{Contents, Verifier, has_name};

use crate::format::{Image, MAX_STATE_BYTES, TRAILER_BYTES, unframe};
use crate::{Fingerprint, Snapshot, Validate};

/// Opens a file without blocking, which a named pipe would otherwise do until it has a writer.
fn open(path: &Path, is_writable: bool) -> anyhow::Result<File> {
    let mut options = File::options();
    options.read(true).write(is_writable).custom_flags(libc::O_NONBLOCK);
    options.open(path).map_err(|error| anyhow!("{error}; check the path and its permissions"))
}

fn open_regular(path: &Path) -> anyhow::Result<File> {
    let file = open(path, false)?;
    ensure!(file.metadata()?.is_file(), "it is not a regular file; check the path");
    Ok(file)
}

/// Opens a disk or a pmem image. Open it for writing if the machine will: overlayfs copies a file up
/// when it is opened for writing, after which it is another file.
pub fn open_image(path: &Path, is_writable: bool) -> anyhow::Result<File> {
    let open = || {
        let file = open(path, is_writable)?;
        let kind = file.metadata()?.file_type();
        ensure!(kind.is_file() || kind.is_block_device(), "it is not a file or a block device");
        Ok(file)
    };
    open().with_context(|| format!("cannot open the image {path:?}"))
}

/// How closely the files of a snapshot are checked.
#[derive(Clone, Copy, PartialEq)]
pub enum Check {
    /// A file is read and its checksum compared, if its inode has changed in any way.
    Strict,
    /// The saved file is not read merely because it has been linked elsewhere. Firecracker's orchestrators link a
    /// snapshot into the jail of each clone, where nothing can be remembered.
    TrustHardLinks,
}

impl Check {
    fn has_contents(self, file: &File, contents: &Contents) -> std::io::Result<bool> {
        Ok(self == Self::TrustHardLinks && contents.matches_hard_link(file)?
            || Verifier::User.verify(file, contents, |_| Ok(()))?)
    }
}

impl Image {
    /// Refuses `file`, which is at `path`, unless it has the saved contents. Returns the
    /// fingerprint of `file`.
    pub(crate) fn verify(
        &self,
        file: &File,
        path: &Path,
        check: Check,
    ) -> anyhow::Result<Fingerprint> {
        let unreadable = || format!("cannot read the image {path:?}");
        let fingerprint = Fingerprint::of(file).with_context(unreadable)?;
        let is_whole = match &self.contents {
            Some(contents) => check.has_contents(file, contents),
            None => self.fingerprint.resembles(file),
        };
        ensure!(
            is_whole.with_context(unreadable)?,
            "the image {path:?} has changed since the snapshot, or is damaged; take a new snapshot, or put a copy of the image from that moment in its place"
        );
        Ok(fingerprint)
    }
}

/// Checks a state file, and returns the version of its format.
pub fn format_version_of(path: &Path, validate: Validate) -> anyhow::Result<u32> {
    let check = || {
        let bytes = read_state_bytes(&open_regular(path)?)?;
        validate(&Snapshot::decode(&bytes)?)?;
        anyhow::Ok(unframe(&bytes)?.0)
    };
    check().with_context(|| cannot_use_state(path))
}

fn cannot_use_state(path: &Path) -> String {
    format!("cannot use the state file {path:?}")
}

fn read_state_bytes(file: &File) -> anyhow::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    // A user may have given the memory file by mistake, so the magic number is read first.
    file.take(8).read_to_end(&mut bytes)?;
    let rest = if bytes.starts_with(b"EBB") { MAX_STATE_BYTES } else { 8 };
    file.take(rest).read_to_end(&mut bytes)?;
    Ok(bytes)
}

impl Snapshot {
    /// Reads a state file.
    pub(crate) fn read(path: &Path) -> anyhow::Result<Self> {
        Ok(Self::read_with(path, |_| Ok(()), |_| Ok(()))?.0)
    }

    /// Reads a state file, and has `open_parts` open the files that go with it. This starts again if a save has
    /// replaced the state file meanwhile, so all of the files are of one snapshot.
    pub(crate) fn read_with<T>(
        path: &Path,
        validate: Validate,
        open_parts: impl Fn(&Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<(Self, T)> {
        let unusable = || cannot_use_state(path);
        loop {
            // While the file is open, no new one can get its inode number.
            let file = open_regular(path).with_context(unusable)?;
            let snapshot = read_state_bytes(&file).and_then(|bytes| Self::decode(&bytes));
            let snapshot = snapshot.with_context(unusable)?;
            validate(&snapshot).with_context(unusable)?;
            let parts = open_parts(&snapshot);
            if has_name(&file, path)? {
                return Ok((snapshot, parts?));
            }
        }
    }

    /// Opens the memory file that was written with the state file. This does not read its pages.
    pub(crate) fn open_memory(&self, path: &Path) -> anyhow::Result<File> {
        let open = || {
            let file = open_regular(path)?;
            let (size, trailer) = self.memory_trailer();
            let length = file.metadata()?.len();
            let expected = size.saturating_add(TRAILER_BYTES as u64);
            ensure!(
                length >= expected,
                "it is truncated or from another snapshot, with {length} of {expected} bytes; use the one that was written with the state file"
            );
            let mut found = [0; TRAILER_BYTES];
            file.read_exact_at(&mut found, size)?;
            ensure!(
                trailer == found,
                "it is from another snapshot; use the one that was written with the state file"
            );
            Ok(file)
        };
        open().with_context(|| format!("cannot use the memory file {path:?}"))
    }

    /// Refuses a memory file that is damaged. `path` is for messages.
    pub(crate) fn verify_memory(
        &self,
        file: &File,
        path: &Path,
        check: Check,
    ) -> anyhow::Result<()> {
        let Some(contents) = &self.memory_contents else { return Ok(()) };
        let is_whole = check.has_contents(file, contents);
        ensure!(
            is_whole.with_context(|| format!("cannot read the memory file {path:?}"))?,
            "the memory file {path:?} is damaged: its checksum is wrong; take the snapshot again, or fetch another copy"
        );
        Ok(())
    }
}
