//! Opening a folder for a clone, which gets writable disks of its own.

use std::fs::{self, File};
use std::io;
use std::os::fd::IntoRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use ebb_api::Name;
use ebb_machine::Saved;
use ebb_machine::devices::Fingerprint;
use ebb_units::Size;

use super::{MEMORY, STATE, root_image_index};
use crate::Config;
use crate::config::InvalidConfig;
use crate::snapshot::{Check, Snapshot, open_image};

/// What a clone has of its own. `None`, or an empty list, keeps what the snapshot has.
#[derive(Default)]
#[expect(missing_docs, reason = "the others are those of `Config`")]
pub struct Overrides {
    pub name: Option<Name>,
    /// A new file for each writable disk. A scratch disk needs none.
    pub disks: Vec<PathBuf>,
    /// Whether what the clone writes to its disks may be thrown away when it ends.
    pub is_ephemeral: bool,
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
    // Once all the files are open, a save can replace the folder without harm.
    let (snapshot, (memory, images)) = Snapshot::read_with(&folder.join(STATE), |snapshot| {
        let memory = snapshot.open_memory(&folder.join(MEMORY))?;
        let images = image_paths(snapshot, folder).map(|path| open_image(&path, false));
        Ok((memory, images.collect::<anyhow::Result<Vec<_>>>()?))
    })?;
    let mut names = names_of_copies(&snapshot, &own)?.into_iter();
    let mut config = clone_config(&snapshot, own)?;

    snapshot.verify_memory(&memory, &folder.join(MEMORY), Check::Strict)?;
    let mut state = snapshot.machine.clone();
    let paths: Vec<_> = image_paths(&snapshot, folder).collect();
    for (index, image) in snapshot.images().enumerate() {
        state.images[index] = image.verify(&images[index], &paths[index], Check::Strict)?;
    }

    let mut copies = NamedCopies::default();
    for (index, (image, file)) in snapshot.images().zip(images).enumerate() {
        if root_image_index(&snapshot) == Some(index) {
            config.machine.pmem[0].path = path_by_descriptor(file);
        } else if image.is_writable {
            let name = names.next().flatten();
            let copy = copy_disk(&file, folder, name.as_deref())
                .with_context(|| format!("cannot copy the disk {:?}", paths[index]))?;
            copies.0.extend(name.clone());
            state.images[index] = Fingerprint::of(&copy)?;
            config.ephemeral_disks.extend(name.is_none().then_some(index));
            config.machine.disks[index].path = name.unwrap_or_else(|| path_by_descriptor(copy));
        }
    }
    Ok((config, Saved { state, memory, catches_up: false }, copies))
}

/// Where each image is. The folder has the writable ones and the root image.
fn image_paths(snapshot: &Snapshot, folder: &Path) -> impl Iterator<Item = PathBuf> {
    snapshot.images().enumerate().map(|(index, image)| {
        let is_in_folder = image.is_writable || root_image_index(snapshot) == Some(index);
        if is_in_folder { folder.join(image.path) } else { image.path.into() }
    })
}

/// The descriptor stays open, since the file may have no other name.
fn path_by_descriptor(file: File) -> PathBuf {
    format!("/proc/self/fd/{}", file.into_raw_fd()).into()
}

fn clone_config(snapshot: &Snapshot, own: Overrides) -> anyhow::Result<Config> {
    let mut config = snapshot.clone_config();
    let machine = &mut config.machine;
    let taps = own.taps.len();
    let interfaces = machine.interfaces.len();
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
    Ok(config)
}

/// For each writable disk, the name of the clone's copy, or `None` if that is thrown away.
fn names_of_copies(snapshot: &Snapshot, own: &Overrides) -> anyhow::Result<Vec<Option<PathBuf>>> {
    let writable = snapshot.images().filter(|image| image.is_writable).count();
    let users_disks = writable.saturating_sub(snapshot.has_init.into());
    let has = match users_disks {
        1 => "the snapshot has 1 writable disk".to_owned(),
        count => format!("the snapshot has {count} writable disks"),
    } + if snapshot.has_init { " beside its scratch disk" } else { "" };
    match own.disks.len() {
        0 if users_disks > 0 && !own.is_ephemeral => bail!(InvalidConfig(format!(
            "{has}, and what the clone writes there would be lost; give --disk a new file for each, or --ephemeral to throw the writes away"
        ))),
        named if ![0, users_disks, writable].contains(&named) => {
            bail!("{has}, and --disk names {named}; give one new file for each")
        }
        _ => {}
    }
    for path in &own.disks {
        ensure!(
            path.symlink_metadata().is_err(),
            "cannot create the disk {path:?}, which exists; with --restore, --disk names a new file"
        );
    }
    // A scratch disk comes first, so it gets a name only if every disk has one.
    let unnamed = std::iter::repeat_n(None, writable - own.disks.len());
    Ok(unnamed.chain(own.disks.iter().cloned().map(Some)).collect())
}

/// The copy gets its name only once it is whole.
fn copy_disk(disk: &File, folder: &Path, name: Option<&Path>) -> anyhow::Result<File> {
    let copy_into = |folder: &Path| {
        let copy = ebb_files::unnamed_file(folder)?;
        ebb_files::copy(disk, &copy).map(|()| copy)
    };
    let Some(name) = name else {
        // A reflink needs the snapshot's own file system, but that may be read-only.
        let elsewhere = |first: io::Error| {
            copy_into("/var/tmp".as_ref()).map_err(|second| {
                anyhow!("cannot write to {folder:?}: {first}, or to \"/var/tmp\": {second}")
            })
        };
        return copy_into(folder).or_else(elsewhere);
    };
    let copy = copy_into(&name.with_file_name(".")).and_then(|copy| {
        // The guest's flushes cover neither the copy's name, nor what it held before a crash of the host.
        copy.sync_all()?;
        let copy = ebb_files::give_name(copy, name)?;
        ebb_files::sync_folder_of(name).map(|()| copy)
    });
    copy.with_context(|| format!("cannot create {name:?}"))
}
