//! Unmounting the user's disks and writing them out, before the guest powers off.

use alloc::format;
use alloc::vec::Vec;

use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags, fsync, open, sync};
use rustix::io::Errno;
use rustix::mount::{MountFlags, UnmountFlags, mount_remount, unmount};
use rustix::process::fchdir;

use crate::procfs;

/// The mount points that the init has set up. They stay mounted, unless a job has mounted a device
/// on one.
const OWN_MOUNTS: [&[u8]; 8] =
    [b"/", b"/proc", b"/sys", b"/sys/fs/cgroup", b"/dev", b"/dev/pts", b"/dev/shm", b"/dev/mqueue"];

/// Unmounts the volumes and the job's file systems, and flushes the user's disks. Call this once the other processes
/// are gone. `kept_scratch` is the root of the scratch disk, if that disk outlives the guest.
///
/// `sync` is avoided where possible, because it would also write out a scratch disk that is about
/// to be thrown away.
pub fn write_out(kept_scratch: Option<&OwnedFd>) {
    let are_unmounted = unmount_all();
    // The first disk is the scratch disk.
    let paths = (b'b'..=b'z').map(|letter| format!("/dev/vd{}", char::from(letter)));
    // An exclusive open fails while the disk is still mounted, even in a mount namespace that this
    // process cannot see. Such a disk needs the `sync`.
    let flushes = paths.map(|path| open(path, OFlags::EXCL, Mode::empty()).and_then(fsync));
    let failures = flushes.take_while(|flush| *flush != Err(Errno::NOENT)).filter(Result::is_err);
    if failures.count() > 0 || !are_unmounted || kept_scratch.is_some() {
        sync();
    }
    // The scratch disk holds the root, so it cannot be unmounted. Remounting it read-only also
    // marks its file system as clean.
    if let Some(scratch) = kept_scratch {
        let _ = fchdir(scratch).and_then(|()| mount_remount(".", MountFlags::RDONLY, ""));
    }
}

/// Unmounts what the job has mounted, and returns whether all of it is gone. One mount may keep
/// another busy, so this repeats until a pass unmounts nothing.
fn unmount_all() -> bool {
    loop {
        let Ok(table) = procfs::read("self/mounts") else { return false };
        let targets: Vec<_> = table.split(|&byte| byte == b'\n').filter_map(job_mount).collect();
        let unmounted =
            targets.iter().rev().filter(|path| unmount(&path[..], UnmountFlags::NOFOLLOW).is_ok());
        if unmounted.count() == 0 {
            return targets.is_empty();
        }
    }
}

/// The mount point in a line of the mount table, unless the mount is the init's own.
fn job_mount(line: &[u8]) -> Option<Vec<u8>> {
    let mut fields = line.split(|&byte| byte == b' ');
    let source = fields.next()?;
    let target = fields.next()?;
    (source.starts_with(b"/dev/") || !OWN_MOUNTS.contains(&target)).then(|| unescape(target))
}

/// Decodes a field of the mount table, in which a character such as a space or a backslash is
/// written as a backslash and three octal digits.
fn unescape(field: &[u8]) -> Vec<u8> {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut path = parts.next().unwrap_or_default().to_vec();
    for (digits, rest) in parts.filter_map(|part| part.split_at_checked(3)) {
        path.push(digits.iter().fold(0, |byte, digit| byte << 3 | digit & 7));
        path.extend(rest);
    }
    path
}
