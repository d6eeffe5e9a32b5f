//! Mounting the job's volumes. Their sources are prepared on the scratch disk, outside the job's
//! root, and are then bound to their targets.

use alloc::format;
use alloc::string::String;

use ebb_init::tree::{Keep, Reader, Writer, quoted};
use ebb_init::{Volume, VolumeSource};
use rustix::fd::OwnedFd;
use rustix::fs::{FileType, Mode, OFlags, Stat, chown, mkdir, open, stat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use rustix::process::{chdir, fchdir};

use crate::failure::{Explain, Outcome};
use crate::users::User;
use crate::{io, mounting};

/// The tag of the virtio-fs device, whose root has an entry for each shared file or folder.
const TAG: &str = "ebb";
const SHARES: &str = "shares";

/// Mounts `volumes` in their order. `user` is the job's user, who owns the shared files.
pub fn mount_all(volumes: &[Volume], user: &str, scratch: &OwnedFd) -> Outcome<()> {
    if volumes.is_empty() {
        return Ok(());
    }
    fchdir(scratch).cannot("enter the scratch disk")?;
    // The copies come first, since a volume hides what the image has beneath it.
    for (number, Volume { source, target }) in volumes.iter().enumerate() {
        if *source == VolumeSource::Scratch {
            copy_to_scratch(target, &scratch_path(number))?;
        }
    }
    let has_shares = volumes.iter().any(|volume| volume.source != VolumeSource::Scratch);
    if has_shares {
        let User { uid, gid, .. } = User::find(user)?;
        mounting::mount_at(TAG, SHARES, "virtiofs", MountFlags::empty(), c"")?;
        // This tells the host who the job's user is.
        chown(SHARES, Some(uid), Some(gid)).cannot("give the volumes to the job's user")?;
    }
    for (number, Volume { source, target }) in volumes.iter().enumerate() {
        match *source {
            VolumeSource::Scratch => bind(&scratch_path(number), target, false)?,
            VolumeSource::Shared { index, is_read_only } => {
                bind(&format!("{SHARES}/{index}"), target, is_read_only)?;
            }
        }
    }
    if has_shares {
        unmount(SHARES, UnmountFlags::DETACH).cannot("unmount the list of volumes")?;
    }
    chdir("/").cannot("leave the scratch disk")
}

fn scratch_path(number: usize) -> String {
    format!("volume{number}")
}

/// Makes the folder `path` with what the image has at `target`.
fn copy_to_scratch(target: &[u8], path: &str) -> Outcome<()> {
    if matches!(stat(target), Err(Errno::NOENT)) {
        return mkdir(path, Mode::from(0o755)).cannot("make a volume");
    }
    // The slash makes a symbolic link at the target lead to its folder.
    let mut reader = Reader::new(&[target, b"/"].concat());
    let mut writer = Writer::new(path.as_bytes(), None, Keep::Owners)?;
    while let Some(item) = reader.next_item()? {
        writer.write(item)?;
    }
    Ok(())
}

fn bind(source: &str, target: &[u8], is_read_only: bool) -> Outcome<()> {
    let action = format!("mount a volume on {}", quoted(target));
    let is_folder = |found: Stat| FileType::from_raw_mode(found.st_mode).is_dir();
    let wants_folder = is_folder(stat(source).cannot(&action)?);
    match stat(target).map(is_folder) {
        Ok(has_folder) if has_folder == wants_folder => Ok(()),
        Ok(true) => Err(format!("cannot {action}: that is a folder, and the volume is a file"))?,
        Ok(false) => Err(format!("cannot {action}: that is a file, and the volume is a folder"))?,
        Err(_) if wants_folder => io::create_folders(target),
        Err(_) => {
            let parent = target.iter().rposition(|&byte| byte == b'/').unwrap_or(0);
            io::create_folders(&target[..parent]).and_then(|()| {
                open(target, OFlags::CREATE | OFlags::CLOEXEC, Mode::from(0o644)).map(drop)
            })
        }
    }
    .cannot(&action)?;
    mount_bind(source, target).cannot(&action)?;
    if is_read_only {
        mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "").cannot(&action)?;
    }
    Ok(())
}
