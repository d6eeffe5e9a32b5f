//! A container's root file system, and what is mounted on it.

use alloc::ffi::CString;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::ffi::CStr;

use ebb_init::pod::{Container, Device, Mount, Number, Root, SharedMemory, Source};
use rustix::fd::{AsFd, BorrowedFd, OwnedFd};
use rustix::fs::{
    AtFlags, CWD, Dir, FileType, Gid, Mode, OFlags, ResolveFlags, Uid, chown, fstat, makedev,
    mkdirat, mknodat, openat, openat2, stat, statvfs, symlink, unlinkat,
};
use rustix::io::{Errno, Result};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_bind, mount_bind_recursive, mount_change, mount_remount, move_mount, open_tree, unmount,
};
use rustix::process::{chdir, pivot_root, umask};

use crate::failure::{Explain, Outcome};
use crate::mounting::{create_mount_point, mount_at};
use crate::{io, root};

/// Where the guest has the virtio-fs device, with an entry for each volume.
pub const VOLUMES: &str = "/volumes";
/// Where a container's root is put together, in its own mount namespace.
const NEW_ROOT: &str = "/container";
const DEVICE_LINKS: [(&str, &str); 6] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/core", "/proc/kcore"),
    ("/dev/ptmx", "pts/ptmx"),
];

pub fn image_path(image: u8) -> String {
    format!("/image{image}")
}

/// The folder of the scratch disk that has what a container has written to its root.
fn layer_path(number: Number) -> String {
    format!("container{number}")
}

fn memory_path(memory: &SharedMemory) -> String {
    format!("/memory{}", memory.id)
}

fn c_string(text: &str) -> Outcome<CString> {
    CString::new(text).map_err(|_| format!("the mount options {text:?} have a NUL byte").into())
}

/// Mounts each tmpfs of the pod that is among `mounts`, unless another container has had it.
pub fn provide_shared_memory(mounts: &[Mount]) -> Outcome<()> {
    for Mount { source, .. } in mounts {
        if let Source::SharedMemory(memory) = source
            && let path = memory_path(memory)
            && stat(&path).is_err()
        {
            mount_at("tmpfs", &path, "tmpfs", MountFlags::empty(), &c_string(&memory.options)?)?;
        }
    }
    Ok(())
}

/// Switches to the container's root, and mounts the rest. The caller has a mount namespace of its
/// own, and the scratch disk as its working directory.
pub fn enter(number: Number, container: &Container) -> Outcome<()> {
    umask(Mode::empty());
    mount_root(number, container.root)?;
    // The sources are taken before the switch, and the targets are found after it. So a symbolic
    // link of the image leads to a place in the container.
    let sources: Vec<_> = container.mounts.iter().map(|mount| take_source(&mount.source)).collect();
    let switch = chdir(NEW_ROOT).and_then(|()| pivot_root(".", "."));
    switch
        .and_then(|()| unmount(".", UnmountFlags::DETACH))
        .and_then(|()| chdir("/"))
        .cannot("switch to the container's root")?;
    for (mount, source) in container.mounts.iter().zip(sources) {
        let action = format!("make the container's mount at {:?}", mount.target);
        attach(mount, source.cannot(&action)?, &action)?;
    }
    for device in &container.devices {
        create_device(device).cannot(&format!("create the device {:?}", device.path))?;
    }
    for (path, target) in DEVICE_LINKS {
        // The configuration may have put something else there.
        let _ = symlink(target, path);
    }
    // If this fails, so does entering the directory, which names it.
    let _ = io::create_folders(container.process.directory.as_bytes());

    let unless_missing = |outcome| if outcome == Err(Errno::NOENT) { Ok(()) } else { outcome };
    for path in &container.read_only_paths {
        unless_missing(mount_bind_recursive(path, path).and_then(|()| make_read_only(path)))
            .cannot(&format!("make {path:?} read-only"))?;
    }
    for path in &container.masked_paths {
        unless_missing(mask(path)).cannot(&format!("mask {path:?}"))?;
    }
    if container.is_root_read_only {
        make_read_only("/").cannot("make the container's root read-only")?;
    }
    set_propagation("/", container.root_propagation).cannot("set the root's propagation")
}

fn mount_root(number: Number, source: Root) -> Outcome<()> {
    match source {
        Root::Image(image) => {
            let image = image_path(image);
            let layer = layer_path(number);
            io::create_folders(layer.as_bytes())
                .and_then(|()| root::create_upper_layer(&image, &layer))
                .cannot("write to the scratch disk")?;
            // With `volatile`, what is about to be deleted is not written out at the unmount.
            let options = root::overlay_options(&image, &layer) + ",volatile";
            mount_at("overlay", NEW_ROOT, "overlay", MountFlags::empty(), &c_string(&options)?)
        }
        Root::Volume(index) => io::create_folders(NEW_ROOT.as_bytes())
            .and_then(|()| mount_bind(format!("{VOLUMES}/{index}"), NEW_ROOT))
            .cannot("mount the container's root"),
    }
}

/// Returns a detached bind mount, or `None` for a file system that has yet to be made.
fn take_source(source: &Source) -> Result<Option<OwnedFd>> {
    let clone = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    match source {
        Source::New { .. } => Ok(None),
        Source::Volume(index) => open_tree(CWD, format!("{VOLUMES}/{index}"), clone).map(Some),
        Source::SharedMemory(memory) => {
            open_tree(open_sub_path(memory)?, "", clone | OpenTreeFlags::AT_EMPTY_PATH).map(Some)
        }
    }
}

/// Another container may have put a symbolic link on the way, which must not lead out of the tmpfs.
fn open_sub_path(memory: &SharedMemory) -> Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::CLOEXEC;
    let root = openat(CWD, memory_path(memory), flags, Mode::empty())?;
    let mode = Mode::from_raw_mode(fstat(&root)?.st_mode);
    let open = |path: &str| openat2(&root, path, flags, Mode::empty(), ResolveFlags::BENEATH);
    let mut path = String::from(".");
    for name in &memory.sub_path {
        // If this fails and nothing is there, so does the next opening.
        let _ = mkdirat(open(&path)?, name, mode);
        path = format!("{path}/{name}");
    }
    open(&path)
}

fn attach(settings: &Mount, tree: Option<OwnedFd>, action: &str) -> Outcome<()> {
    let Mount { source, target, flags, propagation } = settings;
    let flags = MountFlags::from_bits_retain(*flags);
    if let Some(tree) = tree {
        let is_folder = FileType::from_raw_mode(fstat(&tree).cannot(action)?.st_mode).is_dir();
        create_mount_point(target.as_bytes(), is_folder, action)?;
        let how = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
        move_mount(tree, "", CWD, target, how).cannot(action)?;
        if !flags.is_empty() {
            mount_remount(target, MountFlags::BIND | flags, "").cannot(action)?;
        }
    } else if let Source::New { kind, options } = source {
        create_mount_point(target.as_bytes(), true, action)?;
        mount(kind, target, kind, flags, c_string(options)?.as_c_str()).cannot(action)?;
    }
    set_propagation(target, *propagation).cannot(action)
}

fn set_propagation(path: &str, flags: u32) -> Result<()> {
    if flags == 0 {
        Ok(())
    } else {
        mount_change(path, MountPropagationFlags::from_bits_retain(flags))
    }
}

fn create_device(device: &Device) -> Result<()> {
    let Device { path, number: (major, minor), mode, owner: (uid, gid) } = device;
    io::create_parents(path.as_bytes())?;
    let number = makedev(*major, *minor);
    match mknodat(CWD, path, FileType::from_raw_mode(*mode), Mode::from_raw_mode(*mode), number) {
        // A mount is there already.
        Err(Errno::EXIST) => Ok(()),
        made => {
            made.and_then(|()| chown(path, Some(Uid::from_raw(*uid)), Some(Gid::from_raw(*gid))))
        }
    }
}

/// Makes the caller's terminal its `/dev/console`, if its `/dev` allows that.
pub fn bind_console() {
    const CONSOLE: &str = "/dev/console";
    let _ = io::write_file(CONSOLE, b"").and_then(|()| mount_bind("/proc/self/fd/0", CONSOLE));
}

fn make_read_only(path: &str) -> Result<()> {
    // These three flags have the same bits in `statvfs`.
    let kept = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let present = statvfs(path)?.f_flag.bits() & u64::from(kept.bits());
    let present = MountFlags::from_bits_retain(present.try_into().unwrap_or_default());
    mount_remount(path, MountFlags::BIND | MountFlags::RDONLY | present, "")
}

fn mask(path: &str) -> Result<()> {
    match FileType::from_raw_mode(stat(path)?.st_mode).is_dir() {
        true => mount("tmpfs", path, "tmpfs", MountFlags::RDONLY, None),
        false => mount_bind("/dev/null", path),
    }
}

/// Deletes what a container has written to its root. The caller has the scratch disk as its working
/// directory.
pub fn remove_upper_layer(number: Number) -> Outcome<()> {
    match remove_tree(CWD, &c_string(&layer_path(number))?) {
        Err(Errno::NOENT) => Ok(()),
        outcome => outcome.cannot("delete the container's files"),
    }
}

fn remove_tree(parent: BorrowedFd<'_>, name: &CStr) -> Result<()> {
    match unlinkat(parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => {}
        outcome => return outcome,
    }
    let folder = openat(parent, name, OFlags::DIRECTORY | OFlags::NOFOLLOW, Mode::empty())?;
    for entry in Dir::read_from(&folder)? {
        let entry = entry?;
        if ![c".", c".."].contains(&entry.file_name()) {
            remove_tree(folder.as_fd(), entry.file_name())?;
        }
    }
    unlinkat(parent, name, AtFlags::REMOVEDIR)
}
