//! Opening a folder for a clone, which gets writable disks of its own.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};

use super::{MEMORY, STATE};
use crate::format::Image;
use crate::read::{Check, open_image};
use crate::{Fingerprint, ImageRole, Opened, Snapshot, Validate};

/// A snapshot's folder with all its files open, so that a save can replace it without harm.
pub struct Folder {
    path: PathBuf,
    snapshot: Snapshot,
    memory: File,
    /// In the order of [`Snapshot::images`].
    images: Vec<File>,
}

/// A clone's copies of the writable disks. Those that have names are removed on drop, so that a
/// clone that fails to start leaves none behind.
#[derive(Default)]
pub struct DiskCopies {
    named: Vec<PathBuf>,
    /// The copies that are still empty, by the disk's index. Each has the path of the snapshot's own
    /// disk, from which the clone must read what it has not written.
    pub bases: Vec<(usize, PathBuf)>,
}

impl DiskCopies {
    /// Leaves the files where they are.
    pub fn keep(mut self) {
        self.named.clear();
    }
}

impl Drop for DiskCopies {
    fn drop(&mut self) {
        self.named.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

impl Folder {
    /// Reads the state file and opens the other files. This is quick, since it verifies none of those.
    pub fn open(path: &Path, validate: Validate) -> anyhow::Result<Self> {
        let (snapshot, (memory, images)) =
            Snapshot::read_with(&path.join(STATE), validate, |snapshot| {
                let memory = snapshot.open_memory(&path.join(MEMORY))?;
                let open = |(role, image)| open_image(&image_path(path, role, image), false);
                Ok((memory, snapshot.images().map(open).collect::<anyhow::Result<_>>()?))
            })?;
        Ok(Self { path: path.into(), snapshot, memory, images })
    }

    /// The contents of the state file.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// Verifies the files, and copies or shares the writable disks. `copy_path` gives the path for the copy of
    /// the disk with that index, or `None` for a copy that is gone when this process ends.
    pub fn prepare_clone(
        self,
        copy_path: impl Fn(usize) -> Option<PathBuf>,
    ) -> anyhow::Result<(Opened, DiskCopies)> {
        let Self { path: folder, mut snapshot, memory, images: files } = self;
        snapshot.verify_memory(&memory, &folder.join(MEMORY), Check::Strict)?;
        for ((role, image), file) in snapshot.images_mut().zip(&files) {
            image.path = image_path(&folder, role, image);
            image.fingerprint = image.verify(file, &image.path, Check::Strict)?;
        }

        let mut copies = DiskCopies::default();
        for ((role, image), file) in snapshot.images_mut().zip(files) {
            match role {
                ImageRole::WritableDisk(index) => {
                    let path = copy_path(index);
                    let copy = match &path {
                        Some(path) => {
                            copy_disk(&file, path).inspect(|_| copies.named.push(path.clone()))
                        }
                        None => share_disk(file, &folder).map(|(copy, base)| {
                            copies.bases.extend(base.map(|base| (index, path_by_descriptor(base))));
                            copy
                        }),
                    };
                    let copy =
                        copy.with_context(|| format!("cannot copy the disk {:?}", image.path))?;
                    image.fingerprint = Fingerprint::of(&copy)?;
                    image.path = path.unwrap_or_else(|| path_by_descriptor(copy));
                }
                ImageRole::Cached(_) => image.path = path_by_descriptor(file),
                ImageRole::ReadOnly => {}
            }
        }
        Ok((Opened { snapshot, memory }, copies))
    }
}

fn image_path(folder: &Path, role: ImageRole, image: &Image) -> PathBuf {
    if role == ImageRole::ReadOnly { image.path.clone() } else { folder.join(&image.path) }
}

/// A path to an open file. The descriptor is never closed, since the file may have no other name.
fn path_by_descriptor(file: File) -> PathBuf {
    ebb_files::path_of_open(&*ManuallyDrop::new(file))
}

/// Makes a file with no name, which is a reflink of `disk` if the file system has those. Otherwise
/// it is one hole, and `disk` is returned with it as its base.
fn share_disk(disk: File, folder: &Path) -> anyhow::Result<(File, Option<File>)> {
    // A reflink needs the snapshot's own file system, but that may be read-only.
    let copy = ebb_files::unnamed_file(folder).or_else(|first| {
        ebb_files::unnamed_file("/var/tmp".as_ref()).map_err(|second| {
            anyhow!("cannot write to {folder:?}: {first}, or to \"/var/tmp\": {second}")
        })
    })?;
    if rustix::fs::ioctl_ficlone(&copy, &disk).is_ok() {
        return Ok((copy, None));
    }
    ebb_files::lock_base_image(&disk).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => anyhow!("a guest is writing to it"),
        _ => error.into(),
    })?;
    copy.set_len((&disk).seek(SeekFrom::End(0))?)?;
    Ok((copy, Some(disk)))
}

/// Copies a disk to `name`, which appears only once the copy is whole.
fn copy_disk(disk: &File, name: &Path) -> anyhow::Result<File> {
    let copy = ebb_files::unnamed_file(&name.with_file_name(".")).and_then(|copy| {
        ebb_files::copy(disk, &copy)?;
        // The copy and its name must survive a crash of the host. The guest's own flushes would
        // not cover the name, and the guest takes the copied contents to be durable already.
        copy.sync_all()?;
        let copy = ebb_files::link_into_place(copy, name)?;
        ebb_files::sync_folder_of(name).map(|()| copy)
    });
    copy.with_context(|| format!("cannot create {name:?}"))
}
