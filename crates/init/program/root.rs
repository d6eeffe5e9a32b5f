//! The job's root file system. That is an overlay, with the image as its lower layer and the scratch
//! disk as its upper layer.

use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;

use rustix::fd::OwnedFd;
use rustix::fs::{CWD, Gid, Mode, OFlags, Uid, chmod, chown, mkdir, open, stat, symlink};
use rustix::io::Result;
use rustix::mount::{MountFlags, MoveMountFlags, mount_move, move_mount};
use rustix::process::{chdir, chroot};

use crate::failure::{Explain, Outcome};
use crate::mounting::mount_at;

const NEW_ROOT: &str = "/overlay";
/// The mounts of the initramfs that the job gets, with those beneath them.
const KEPT_MOUNTS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// Mounts the root file system and switches to it. Returns a descriptor for the root of the scratch
/// disk, which no path reaches after the switch. The guest of a pod gets an empty root instead of
/// its image, since its containers have roots of their own.
pub fn enter(is_pod: bool) -> Outcome<OwnedFd> {
    let plain = MountFlags::empty();
    // With `discard`, the host gets back the disk space and the page cache of deleted files.
    mount_at("/dev/vda", "/scratch", "ext4", plain, c"discard,no_prefetch_block_bitmaps")?;
    let scratch = open_folder("/scratch").cannot("open the scratch disk")?;
    if is_pod {
        mount_at("tmpfs", NEW_ROOT, "tmpfs", plain, c"mode=755")?;
    } else {
        create_upper_layer("/image", "/scratch").cannot("write to the scratch disk")?;
        let options = CString::new(overlay_options("/image", "/scratch")).unwrap_or_default();
        mount_at("overlay", NEW_ROOT, "overlay", plain, &options)?;
    }

    let kept = KEPT_MOUNTS.map(|path| (path, open_folder(path)));
    let switch = chdir(NEW_ROOT).and_then(|()| mount_move(".", "/")).and_then(|()| chroot("."));
    switch.and_then(|()| chdir("/")).cannot("switch to the image")?;
    // These move after the switch, so that a symbolic link of the image leads to a place in it.
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    for (path, mount) in kept {
        let _ = mkdir(path, Mode::from(0o755));
        let outcome = mount.and_then(|mount| move_mount(mount, "", CWD, path, flags));
        outcome.cannot(&format!("mount {path}"))?;
    }
    // An image that does not allow these can still run most jobs.
    let _ = mkdir("/etc", Mode::from(0o755));
    let _ = symlink("/proc/mounts", "/etc/mtab");
    let _ = mkdir("/tmp", Mode::RWXU).and_then(|()| chmod("/tmp", Mode::from(0o1777)));
    Ok(scratch)
}

fn open_folder(path: &str) -> Result<OwnedFd> {
    open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

/// The options of an overlay on `image`, after [`create_upper_layer`] with the same arguments.
pub fn overlay_options(image: &str, folder: &str) -> String {
    // Without `xino`, a file has the device number of its layer, and `du -x` skips it.
    format!(
        "lowerdir={image},upperdir={folder}/upper,workdir={folder}/work,redirect_dir=on,index=on,xino=on"
    )
}

/// Creates an overlay's upper and work folders in `folder`. The overlay's root takes its owner and
/// mode from the upper folder, so those are copied from the image's root. As in a container, every
/// user may enter it, since many images are made from a private temporary folder.
pub fn create_upper_layer(image: &str, folder: &str) -> Result<()> {
    let root = stat(image)?;
    let upper = format!("{folder}/upper");
    mkdir(format!("{folder}/work"), Mode::RWXU)?;
    mkdir(&upper, Mode::RWXU)?;
    chown(&upper, Some(Uid::from_raw(root.st_uid)), Some(Gid::from_raw(root.st_gid)))?;
    chmod(&upper, Mode::from_raw_mode(root.st_mode | 0o555))
}
