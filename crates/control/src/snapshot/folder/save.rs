//! Saving a guest to a folder. The files have no names while they are written, so a save that is killed leaves none.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use ebb_api::Client;
use ebb_files::{Checksum, Contents, Verifier};
use ebb_machine::devices::Fingerprint;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::spawn_blocking;

use super::destination::Destination;
use super::{IMAGE, MEMORY, disk_name, root_image_index};
use crate::snapshot::write::{MemoryWriter, check_guest_uses};
use crate::snapshot::{Checksums, Snapshot, open_image, stream};

/// A disk or a pmem image, once the guest no longer has to stay paused for it.
enum Image {
    /// A copy of a writable disk.
    Copy(File),
    /// The root image of a guest that runs ebb's init. The cache may be pruned, so the folder gets a hard link to it,
    /// with which clones still share its pages with the guests that boot from it.
    Root(File),
    /// A read-only image, which stays where it is.
    Outside(File),
}

/// Saves a guest, and replaces any snapshot in `folder`. `progress` is told the bytes of memory written so far,
/// which is also what this returns.
pub async fn save(
    client: &Client,
    folder: &Path,
    mut progress: impl FnMut(u64),
) -> anyhow::Result<u64> {
    crate::launch::survive_file_size_limit();
    client.status().await?;
    let pid = client.pid()?.context("cannot find the guest's process")?;
    let destination = Destination::claim(folder)?;
    let unwritten = || format!("cannot write to {:?}", destination.folder());
    let memory = destination.unnamed_file()?;

    let mut connection = client.snapshot_stream().await?;
    let mut writer = MemoryWriter::new(&memory);
    let mut written = 0;
    let write = |offset, bytes: &[u8]| {
        written += bytes.len() as u64;
        progress(written);
        writer.write(offset, bytes).with_context(unwritten)
    };
    let mut snapshot = stream::receive(&mut connection, write).await?;
    let memory_checksum = writer.finish();
    resolve_paths(&mut snapshot, pid)?;
    let images = gather_images(&snapshot, &destination, &mut connection).await?;
    // The guest need not wait for the checksums, or for the host's disk.
    drop(connection);

    let memory = in_background(move || memory.sync_all().map(|()| memory)).await;
    let memory = destination.add(MEMORY, memory.with_context(unwritten)?)?;
    let mut checksums =
        Checksums { memory: Contents::of_written(&memory, memory_checksum)?, images: Vec::new() };
    for (index, image) in images.into_iter().enumerate() {
        checksums.images.push(add_image(&mut snapshot, index, image, &destination).await?);
    }
    snapshot.checksums = Some(checksums);
    snapshot.is_in_folder = true;
    destination.publish(&snapshot.encode()?)?;
    Ok(written)
}

/// Keeps the command free to act on a signal.
async fn in_background<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    spawn_blocking(work).await?
}

/// Opens the guest's images, and copies the writable ones while `connection` keeps the guest paused.
async fn gather_images(
    snapshot: &Snapshot,
    destination: &Destination,
    connection: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> anyhow::Result<Vec<Image>> {
    let mut images = Vec::new();
    for (index, image) in snapshot.images().enumerate() {
        let path = image.path;
        let is_root = root_image_index(snapshot) == Some(index);
        ensure!(
            is_root || !destination.contains(path),
            "the guest uses {path:?}, which would be replaced; choose another folder"
        );
        let file = open_image(path, false)?;
        check_guest_uses(&file, path, image.fingerprint)?;
        if !image.is_writable {
            images.push(if is_root { Image::Root(file) } else { Image::Outside(file) });
            continue;
        }
        let to = destination.unnamed_file()?;
        let copy = in_background(move || ebb_files::copy(&file, &to).map(|()| to));
        let copy = stream::keep_paused(connection, copy).await?.with_context(|| {
            format!("cannot copy the disk {path:?} to {:?}", destination.folder())
        })?;
        images.push(Image::Copy(copy));
    }
    Ok(images)
}

/// Puts an image in the folder if it belongs there, and has the snapshot refer to that file.
async fn add_image(
    snapshot: &mut Snapshot,
    index: usize,
    image: Image,
    destination: &Destination,
) -> anyhow::Result<Contents> {
    let (file, contents) = match image {
        Image::Copy(file) => {
            let finish = move || {
                file.sync_all()?;
                Ok((Checksum::of_file(&file, |_| Ok(()))?, file))
            };
            let unwritten = || format!("cannot write to {:?}", destination.folder());
            let (checksum, file) = in_background(finish).await.with_context(unwritten)?;
            let file = destination.add(&disk_name(index), file)?;
            snapshot.config.disks[index].path = disk_name(index).into();
            let contents = Contents::of_written(&file, checksum)?;
            (file, contents)
        }
        Image::Root(file) => {
            snapshot.config.pmem[0].path = IMAGE.into();
            let (file, _) = read_contents(file).await?;
            let link = || destination.add(IMAGE, file.try_clone()?);
            read_contents(Verifier::User.across_link_change(&file, link)?).await?
        }
        Image::Outside(file) => read_contents(file).await?,
    };
    snapshot.machine.images[index] = Fingerprint::of(&file)?;
    Ok(contents)
}

async fn read_contents(file: File) -> anyhow::Result<(File, Contents)> {
    let read = move || Verifier::User.contents(&file).map(|contents| (file, contents));
    in_background(read).await.context("cannot read a read-only image")
}

/// Makes the VMM's paths mean the same to any other process.
fn resolve_paths(snapshot: &mut Snapshot, pid: i32) -> anyhow::Result<()> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    let config = &mut snapshot.config;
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
