//! Opening a folder for a clone, which gets writable disks of its own.

use std::fs::{self, File};
use std::os::fd::IntoRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use ebb_api::Name;
use ebb_machine::{MachineConfig, Saved};
use ebb_units::Size;

use super::{MEMORY, STATE};
use crate::Config;
use crate::snapshot::files::create_private;
use crate::snapshot::{Snapshot, disk_copy};

/// What a clone has of its own. `None`, or an empty list, keeps what the snapshot has.
#[derive(Default)]
#[expect(missing_docs, reason = "the others are those of `Config`")]
pub struct Overrides {
    pub name: Option<Name>,
    /// A new file for each writable disk. Without these, what the clone writes is gone when it ends.
    pub disks: Vec<PathBuf>,
    /// A tap for each interface.
    pub taps: Vec<String>,
    pub vsock: Option<PathBuf>,
    pub min_memory: Option<Size>,
    pub weight: Option<u32>,
    pub locks_code: Option<bool>,
}

/// The files that were made for [`Overrides::disks`]. They are removed on drop, unless the clone has started.
#[derive(Default)]
pub struct NamedCopies(Vec<PathBuf>);

impl NamedCopies {
    pub fn keep(mut self) {
        self.0.clear();
    }
}

impl Drop for NamedCopies {
    fn drop(&mut self) {
        self.0.iter().for_each(|path| drop(fs::remove_file(path)));
    }
}

pub fn open(folder: &Path, own: Overrides) -> anyhow::Result<(Config, Saved, NamedCopies)> {
    let mut snapshot = Snapshot::read(&folder.join(STATE))?;
    if let Some(image) = snapshot.config.pmem.first_mut().filter(|_| snapshot.has_init) {
        image.path = std::path::absolute(folder.join(&image.path))?;
    }
    let (mut config, saved) =
        (snapshot.clone_config(), snapshot.with_memory(&folder.join(MEMORY), false)?);
    let machine = &mut config.machine;
    let (taps, interfaces) = (own.taps.len(), machine.interfaces.len());
    ensure!(
        taps == 0 || taps == interfaces,
        "the snapshot has {interfaces} interfaces, and --net names {taps} taps"
    );
    machine.interfaces.iter_mut().zip(own.taps).for_each(|(interface, tap)| interface.tap = tap);
    if let Some(path) = own.vsock {
        machine
            .vsock
            .as_mut()
            .context("the snapshot has no vsock device; leave out --vsock")?
            .path = path;
    }
    machine.locks_code = own.locks_code.unwrap_or(machine.locks_code);
    config.name = own.name.unwrap_or(config.name);
    config.weight = own.weight.unwrap_or(config.weight);
    config.min_memory = own.min_memory.unwrap_or(config.min_memory);
    let size = Size(machine.memory.size);
    ensure!(config.min_memory <= size, "--min-memory is more than the guest's {size}; lower it");
    // The machine checks these too, but by then a copy could no longer be removed.
    let images = snapshot.image_paths().zip(&snapshot.machine.images);
    for (path, fingerprint) in images.filter(|(path, _)| path.is_absolute()) {
        let file = File::open(path).with_context(|| format!("cannot open the image {path:?}"))?;
        fingerprint.check(&file, path)?;
    }
    let copies = copy_disks(folder, &snapshot, &mut config.machine, own.disks)?;
    Ok((config, saved, copies))
}

fn copy_disks(
    folder: &Path,
    snapshot: &Snapshot,
    config: &mut MachineConfig,
    paths: Vec<PathBuf>,
) -> anyhow::Result<NamedCopies> {
    let disks = config.disks.iter_mut().zip(&snapshot.machine.images);
    let writable: Vec<_> = disks.filter(|(disk, _)| !disk.is_read_only).collect();
    // A scratch disk is not the user's to keep.
    let scratch_disks = usize::from(snapshot.has_init);
    let users_disks = writable.len().saturating_sub(scratch_disks);
    ensure!(
        paths.is_empty() || paths.len() == users_disks,
        "the snapshot has {users_disks} writable disks, and --disk names {} files",
        paths.len()
    );
    let (mut paths, mut copies) = (paths.into_iter(), NamedCopies::default());
    for (index, (disk, fingerprint)) in writable.into_iter().enumerate() {
        let source = folder.join(&disk.path);
        let from =
            File::open(&source).with_context(|| format!("cannot open the disk {source:?}"))?;
        fingerprint.check(&from, &source)?;
        let is_scratch = index < scratch_disks;
        let named = if is_scratch { None } else { paths.next() };
        let to = match &named {
            Some(path) => create_private(path)
                .map_err(|error| anyhow!("cannot create the disk {path:?}: {error}; with --restore, --disk names a new file"))?,
            None => unnamed_file(folder).or_else(|_| unnamed_file(Path::new("/var/tmp"))).context("cannot create the clone's disk; name a file with --disk")?,
        };
        copies.0.extend(named.clone());
        disk_copy::copy(&from, &to).with_context(|| format!("cannot copy the disk {source:?}"))?;
        disk.path = named.unwrap_or_else(|| {
            if !is_scratch {
                tracing::info!(
                    "what the clone writes to its disk {:?} is gone when it ends; --disk keeps it",
                    disk.id
                );
            }
            // The descriptor stays open, as the file's only name.
            format!("/proc/self/fd/{}", to.into_raw_fd()).into()
        });
    }
    Ok(copies)
}

fn unnamed_file(folder: &Path) -> std::io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).mode(0o600).open(folder)
}
