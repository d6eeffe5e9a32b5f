//! Saving a guest to a folder. The files have no names while they are written, so a save that is
//! killed leaves nothing behind.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ebb_files::{Checksum, Contents, Verifier};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::spawn_blocking;

use super::destination::Destination;
use super::{MEMORY, disk_name};
use crate::format::Image;
use crate::read::open_image;
use crate::write::{MemoryWriter, check_guest_uses};
use crate::{Fingerprint, ImageRole, Snapshot, stream};

/// Saves a guest, and replaces any snapshot in `folder`. Returns the bytes of memory written.
///
/// `connect` asks the guest's VMM, whose process is `vmm_pid`, for a [`stream`]. That pauses the
/// guest, so it is called only once the folder is known to be usable. `progress` is told the bytes
/// of memory written so far.
pub async fn save<S: AsyncRead + AsyncWrite + Unpin>(
    folder: &Path,
    vmm_pid: i32,
    connect: impl AsyncFnOnce() -> anyhow::Result<S>,
    mut progress: impl FnMut(u64),
) -> anyhow::Result<u64> {
    let destination = Destination::claim(folder)?;
    let cannot_write = || destination.cannot_write();
    let memory = destination.unnamed_file()?;

    let mut connection = connect().await?;
    let mut writer = MemoryWriter::new(&memory);
    let mut written = 0;
    let write = |offset, bytes: &[u8]| {
        written += bytes.len() as u64;
        progress(written);
        writer.write(offset, bytes).with_context(cannot_write)
    };
    let mut snapshot = stream::receive(&mut connection, write).await?;
    let memory_checksum = writer.finish();
    resolve_paths(&mut snapshot, vmm_pid)?;
    let files = open_or_copy_images(&snapshot, &destination, &mut connection).await?;
    // This resumes the guest, which need not wait for the checksums or for the host's disk.
    drop(connection);

    let memory = in_background(move || memory.sync_all().map(|()| memory)).await;
    let memory = destination.add(MEMORY, memory.with_context(cannot_write)?)?;
    snapshot.memory_contents = Some(Contents::of_written(&memory, memory_checksum)?);
    for ((role, image), file) in snapshot.images_mut().zip(files) {
        record_image(role, image, file, &destination).await?;
    }
    snapshot.is_in_folder = true;
    destination.publish(&snapshot.encode()?)?;
    Ok(written)
}

/// Runs slow file I/O on another thread, so that the caller can still react to a signal.
async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(work).await?
}

/// Returns a file for each image: the image itself if it is read-only, and otherwise a copy, which
/// is made while `connection` keeps the guest paused.
async fn open_or_copy_images(
    snapshot: &Snapshot,
    destination: &Destination,
    connection: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> anyhow::Result<Vec<File>> {
    let mut files = Vec::new();
    for (role, image) in snapshot.images() {
        let path = &image.path;
        ensure!(
            matches!(role, ImageRole::Cached(_)) || !destination.contains(path),
            "the guest uses {path:?}, which would be replaced; choose another folder"
        );
        let file = open_image(path, false)?;
        check_guest_uses(&file, image)?;
        if !role.is_writable() {
            files.push(file);
            continue;
        }
        let to = destination.unnamed_file()?;
        let copy = in_background(move || ebb_files::copy(&file, &to).map(|()| to));
        let copy = stream::keep_paused(connection, copy).await?.with_context(|| {
            format!("cannot copy the disk {path:?} to {:?}", destination.folder())
        })?;
        files.push(copy);
    }
    Ok(files)
}

/// Puts `file` in the folder if its role asks for that, and makes `image` describe the result.
async fn record_image(
    role: ImageRole,
    image: &mut Image,
    file: File,
    destination: &Destination,
) -> anyhow::Result<()> {
    let (file, contents) = match role {
        ImageRole::WritableDisk(index) => {
            let finish = move || {
                file.sync_all()?;
                Ok((Checksum::of_file(&file, |_| Ok(()))?, file))
            };
            let (checksum, file) =
                in_background(finish).await.with_context(|| destination.cannot_write())?;
            let file = destination.add(&disk_name(index), file)?;
            image.path = disk_name(index).into();
            let contents = Contents::of_written(&file, checksum)?;
            (file, contents)
        }
        ImageRole::Cached(name) => {
            image.path = name.into();
            // The first read records the image as verified. The link then carries that record over,
            // so the second reads the data only if the link had to be a copy.
            let (file, _) = read_contents(file).await?;
            let link = || destination.add(name, file.try_clone()?);
            read_contents(Verifier::User.across_link_change(&file, link)?).await?
        }
        ImageRole::ReadOnly => read_contents(file).await?,
    };
    image.fingerprint = Fingerprint::of(&file)?;
    image.contents = Some(contents);
    Ok(())
}

async fn read_contents(file: File) -> anyhow::Result<(File, Contents)> {
    let read = move || Verifier::User.contents(&file).map(|contents| (file, contents));
    in_background(read).await.context("cannot read a read-only image")
}

/// Rewrites the paths that mean something only in the VMM's process: those that are relative, and
/// those under `/proc/self`.
fn resolve_paths(snapshot: &mut Snapshot, vmm_pid: i32) -> anyhow::Result<()> {
    let process = PathBuf::from(format!("/proc/{vmm_pid}"));
    let resolve = |path: &mut PathBuf| {
        if let Ok(rest) = path.strip_prefix("/proc/self") {
            *path = process.join(rest);
        } else if path.is_relative() {
            let cwd = process.join("cwd").read_link();
            let cwd =
                cwd.context("cannot find the guest's images; run this as the guest's user")?;
            *path = cwd.join(&path);
        }
        anyhow::Ok(())
    };
    for (_, image) in snapshot.images_mut() {
        resolve(&mut image.path)?;
    }
    match &mut snapshot.machine.config.vsock {
        Some(vsock) if !vsock.path.as_os_str().is_empty() => resolve(&mut vsock.path),
        _ => Ok(()),
    }
}
