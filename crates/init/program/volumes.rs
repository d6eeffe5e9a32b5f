//! Mounting the job's volumes. Their sources are prepared on the scratch disk, outside the job's
//! root, and are then bound to their targets.

use alloc::format;
use alloc::string::String;

use ebb_init::tree::{Keep, Reader, Writer, quoted};
use ebb_init::{Volume, VolumeSource};
use rustix::fd::OwnedFd;
use rustix::fs::{FileType, Mode, chown, mkdir, stat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};
use rustix::process::{chdir, fchdir};

use crate::failure::{Explain, Outcome};
use crate::mounting;
use crate::users::User;

/// The tag of the virtio-fs device, whose root has an entry for each shared file or folder.
pub const TAG: &str = "ebb";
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
    let is_folder = FileType::from_raw_mode(stat(source).cannot(&action)?.st_mode).is_dir();
    mounting::create_mount_point(target, is_folder, &action)?;
    mount_bind(source, target).cannot(&action)?;
    if is_read_only {
        mount_remount(target, MountFlags::BIND | MountFlags::RDONLY, "").cannot(&action)?;
    }
    Ok(())
}
