//! Writing a folder beside its place, and then swapping it in.

use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use ebb_api::Client;
use ebb_machine::devices::Fingerprint;

use super::{IMAGE, MEMORY, STATE, disk_name};
use crate::snapshot::files::{create_private, exchange, partial, sync_folder_of};
use crate::snapshot::{Snapshot, disk_copy, stream};

fn is_part_of_a_snapshot(name: &OsString) -> bool {
    [STATE.into(), MEMORY.into(), IMAGE.into()]
        .into_iter()
        .chain((0..16).map(disk_name))
        .any(|part| *name == *part)
}

/// What is in the folder will be deleted, so that must be a snapshot as it was written, and nothing else.
fn check_replaceable(folder: &Path) -> anyhow::Result<()> {
    ensure!(
        std::env::current_dir().ok().as_deref() != Some(folder),
        "{folder:?} is the working directory, which would be replaced; name a folder in it"
    );
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        entries => entries.with_context(|| format!("cannot use {folder:?}"))?,
    };
    let earlier = Snapshot::read(&folder.join(STATE)).ok().filter(|earlier| earlier.is_in_folder);
    for entry in entries {
        let (name, path) = entry.map(|entry| (entry.file_name(), entry.path()))?;
        let is_part = earlier.as_ref().is_some_and(|earlier| {
            let mut disks = earlier.config.disks.iter().zip(&earlier.machine.images);
            let is_unchanged = |fingerprint: &Fingerprint| {
                File::open(&path).is_ok_and(|file| fingerprint.check(&file, &path).is_ok())
            };
            name == STATE
                || name == MEMORY
                || name == IMAGE && earlier.has_init
                || disks.any(|(disk, fingerprint)| disk.path == name && is_unchanged(fingerprint))
        });
        ensure!(
            is_part,
            "{folder:?} holds {name:?}, which is no part of a snapshot or has changed since; choose a new or empty folder"
        );
    }
    Ok(())
}

/// The folder under its partial name, which is locked. What has that name is removed on drop.
struct Partial {
    path: PathBuf,
    lock: File,
}

impl Partial {
    fn create(folder: &Path) -> anyhow::Result<Self> {
        check_replaceable(folder)?;
        let path = partial(folder)?;
        let create = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&path)
                .and_then(|()| File::open(&path))
        };
        let lock = create().with_context(|| format!("cannot create {path:?}"))?;
        lock.try_lock().map_err(|_| {
            anyhow!("another snapshot is being written to {folder:?}; wait for that one")
        })?;
        let partial = Self { path, lock };
        partial.clear();
        Ok(partial)
    }

    fn clear(&self) {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        for entry in entries.filter(|entry| is_part_of_a_snapshot(&entry.file_name())) {
            let _ = fs::remove_file(entry.path());
        }
    }

    /// The cache may be pruned, so a snapshot has the image too. With a hard link, clones still share its pages with
    /// the guests that boot from it.
    fn keep_image(&self, path: &Path, fingerprint: &Fingerprint) -> anyhow::Result<File> {
        let from = File::open(path)?;
        fingerprint.check(&from, path)?;
        if fs::hard_link(path, self.path.join(IMAGE)).is_ok() {
            return Ok(from);
        }
        let to = self.create_file(IMAGE)?;
        disk_copy::copy(&from, &to)?;
        Ok(to)
    }

    fn create_file(&self, name: &str) -> anyhow::Result<File> {
        create_private(&self.path.join(name))
            .with_context(|| format!("cannot create {name} in {:?}", self.path))
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        self.clear();
        let _ = fs::remove_dir(&self.path);
    }
}

/// Saves a guest, and replaces any snapshot in `folder`. `progress` is told the bytes of memory written so far,
/// which is also what this returns.
pub async fn save(
    client: &Client,
    folder: &Path,
    mut progress: impl FnMut(u64),
) -> anyhow::Result<u64> {
    crate::launch::survive_file_size_limit();
    let pid = client
        .status()
        .await
        .and_then(|_| client.pid())?
        .context("cannot find the guest's process")?;
    let folder = &folder.canonicalize().or_else(|_| std::path::absolute(folder))?;
    let unwritten = |error: io::Error| anyhow!("cannot write to {folder:?}: {error}");
    let partial = Partial::create(folder)?;
    let (memory, mut written) = (partial.create_file(MEMORY)?, 0);

    let mut connection = client.snapshot_stream().await?;
    let write = |offset, bytes: &[u8]| {
        written += bytes.len() as u64;
        progress(written);
        memory.write_all_at(bytes, offset).map_err(unwritten)
    };
    let mut snapshot = stream::receive(&mut connection, write).await?;
    resolve_paths(&mut snapshot, pid)?;
    snapshot.is_in_folder = true;
    let root_image = snapshot.config.pmem.first_mut().filter(|_| snapshot.has_init);
    let root_image = root_image.map(|image| std::mem::replace(&mut image.path, IMAGE.into()));
    if let Some(image) = snapshot
        .image_paths()
        .filter(|path| path.is_absolute())
        .find(|path| path.canonicalize().is_ok_and(|path| path.starts_with(folder)))
    {
        anyhow::bail!("the guest uses {image:?}, which would be replaced; choose another folder");
    }
    let mut files = vec![memory];
    let disks = snapshot.config.disks.iter_mut().zip(&mut snapshot.machine.images).enumerate();
    for (index, (disk, fingerprint)) in disks.filter(|(_, (disk, _))| !disk.is_read_only) {
        let from = File::open(&disk.path)
            .with_context(|| format!("cannot open the disk {:?}", disk.path))?;
        ensure!(
            fingerprint.is_of(&from)?,
            "{:?} is no longer the file that the guest uses; put that back",
            disk.path
        );
        fingerprint.check(&from, &disk.path)?;
        let to = partial.create_file(&disk_name(index))?;
        let mut copy =
            tokio::task::spawn_blocking(move || disk_copy::copy(&from, &to).map(|()| to));
        let to = loop {
            match tokio::time::timeout(stream::HEARTBEAT_PERIOD, &mut copy).await {
                Ok(outcome) => {
                    break outcome?.with_context(|| {
                        format!("cannot copy the disk {:?} to {folder:?}", disk.path)
                    })?;
                }
                Err(_) => stream::heartbeat(&mut connection).await?,
            }
        };
        stream::heartbeat(&mut connection).await?;
        (*fingerprint, disk.path) = (Fingerprint::of(&to)?, disk_name(index).into());
        files.push(to);
    }
    // The guest need not wait for the disk.
    drop(connection);
    if let Some(path) = root_image {
        let fingerprint = snapshot
            .machine
            .images
            .get(snapshot.config.disks.len())
            .context("the guest's state lacks its image")?;
        files.push(
            partial
                .keep_image(&path, fingerprint)
                .with_context(|| format!("cannot put the image {path:?} in {folder:?}"))?,
        );
    }

    let mut state = partial.create_file(STATE)?;
    state.write_all(&snapshot.encode()?).map_err(unwritten)?;
    files.iter().chain([&state, &partial.lock]).try_for_each(File::sync_all).map_err(unwritten)?;
    exchange(&partial.path, folder).and_then(|()| sync_folder_of(folder)).map_err(unwritten)?;
    Ok(written)
}

/// Makes the VMM's paths mean the same to any other process.
fn resolve_paths(snapshot: &mut Snapshot, pid: i32) -> anyhow::Result<()> {
    let (process, config) = (Path::new("/proc").join(pid.to_string()), &mut snapshot.config);
    let disks = config.disks.iter_mut().map(|disk| &mut disk.path);
    let pmem = config.pmem.iter_mut().map(|image| &mut image.path);
    let vsock = config.vsock.as_mut().filter(|vsock| vsock.has_socket());
    for path in disks.chain(pmem).chain(vsock.map(|vsock| &mut vsock.path)) {
        if let Ok(rest) = path.strip_prefix("/proc/self") {
            *path = process.join(rest);
        } else if path.is_relative() {
            let cwd = process.join("cwd").read_link();
            *path = cwd
                .context("cannot find the guest's images; run this as the guest's user")?
                .join(&path);
        }
    }
    Ok(())
}
