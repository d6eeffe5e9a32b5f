//! Opening a snapshot's files, and verifying them.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use ebb_files::{Contents, Verifier, has_name};
use ebb_machine::devices::Fingerprint;

use super::Snapshot;
use super::format::{MAX_STATE_BYTES, TRAILER_BYTES, trailer};

/// A named pipe is refused too, without waiting for its writer.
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

/// Opens a disk or a pmem image. Open one for writing if the machine will, since overlayfs then makes it another file.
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
    /// A file whose inode has changed in any way is read.
    Strict,
    /// The saved file is not read merely because it has been linked elsewhere. Firecracker's orchestrators link a
    /// snapshot into the jail of each clone, where nothing can be remembered.
    TrustHardLinks,
}

impl Check {
    fn finds(self, file: &File, contents: &Contents) -> std::io::Result<bool> {
        Ok(self == Self::TrustHardLinks && contents.are_linked_as(file)?
            || Verifier::User.verify(file, contents, |_| Ok(()))?)
    }
}

/// What a snapshot records of one of its disks or pmem images.
pub struct SavedImage<'a> {
    pub path: &'a Path,
    pub is_writable: bool,
    pub fingerprint: &'a Fingerprint,
    contents: Option<&'a Contents>,
}

impl SavedImage<'_> {
    /// Refuses `file`, which is at `path`, unless it has the saved contents. Returns its own fingerprint.
    pub fn verify(&self, file: &File, path: &Path, check: Check) -> anyhow::Result<Fingerprint> {
        let unreadable = || format!("cannot read the image {path:?}");
        let fingerprint = Fingerprint::of(file).with_context(unreadable)?;
        let is_whole = match self.contents {
            Some(contents) => check.finds(file, contents),
            None => self.fingerprint.resembles(file),
        };
        ensure!(
            is_whole.with_context(unreadable)?,
            "the image {path:?} has changed since the snapshot, or is damaged; take a new snapshot, or put a copy of the image from that moment in its place"
        );
        Ok(fingerprint)
    }
}

impl Snapshot {
    /// Reads a state file.
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        Ok(Self::read_with(path, |_| Ok(()))?.0)
    }

    /// Reads a state file, and has `open_parts` open the files that go with it. This starts again if a save has
    /// replaced the state file meanwhile, so all of the files are of one snapshot.
    pub(crate) fn read_with<T>(
        path: &Path,
        open_parts: impl Fn(&Self) -> anyhow::Result<T>,
    ) -> anyhow::Result<(Self, T)> {
        let unusable = || format!("cannot use the state file {path:?}");
        loop {
            // While the file is open, no new one can get its inode number.
            let file = open_regular(path).with_context(unusable)?;
            let snapshot = Self::read_from(&file).with_context(unusable)?;
            let parts = open_parts(&snapshot);
            if has_name(&file, path)? {
                return Ok((snapshot, parts?));
            }
        }
    }

    fn read_from(file: &File) -> anyhow::Result<Self> {
        let mut bytes = Vec::new();
        // This fails early if the path is that of the memory file.
        file.take(8).read_to_end(&mut bytes)?;
        let rest = if bytes.starts_with(b"EBB") { MAX_STATE_BYTES } else { 8 };
        file.take(rest).read_to_end(&mut bytes)?;
        Self::decode(&bytes)
    }

    /// Its disks, and then its pmem images.
    pub(crate) fn images(&self) -> impl Iterator<Item = SavedImage<'_>> {
        let disks = self.config.disks.iter().map(|disk| (&disk.path, !disk.is_read_only));
        let pmem = self.config.pmem.iter().map(|image| (&image.path, false));
        let images = disks.chain(pmem).zip(&self.machine.images).enumerate();
        images.map(|(index, ((path, is_writable), fingerprint))| SavedImage {
            path,
            is_writable,
            fingerprint,
            contents: self.checksums.as_ref().map(|checksums| &checksums.images[index]),
        })
    }

    /// Opens the memory file that was written with the state file. This does not read its pages.
    pub(crate) fn open_memory(&self, path: &Path) -> anyhow::Result<File> {
        let open = || {
            let file = open_regular(path)?;
            let size = self.config.memory.size;
            let length = file.metadata()?.len();
            let expected = size + TRAILER_BYTES as u64;
            ensure!(
                length >= expected,
                "it is truncated or from another snapshot, with {length} of {expected} bytes; use the one that was written with the state file"
            );
            let mut found = [0; TRAILER_BYTES];
            file.read_exact_at(&mut found, size)?;
            ensure!(
                trailer(self.id) == found,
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
        let Some(checksums) = &self.checksums else { return Ok(()) };
        let is_whole = check.finds(file, &checksums.memory);
        ensure!(
            is_whole.with_context(|| format!("cannot read the memory file {path:?}"))?,
            "the memory file {path:?} is damaged: its checksum is wrong; take the snapshot again, or fetch another copy"
        );
        Ok(())
    }
}
