//! Waiting for a device and mounting it, with errors that name the driver that may be missing.

use alloc::format;
use core::ffi::CStr;

use rustix::fs::{FileType, Mode, OFlags, mkdir, open, stat};
use rustix::io::Errno;
use rustix::mount::{MountFlags, mount};

use crate::failure::{Explain, Outcome};
use crate::io;

const DEVICE_TIMEOUT_MS: u32 = 60_000;
const DEVICE_POLL_MS: u32 = 2;

pub fn mount_at(
    source: &str,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &CStr,
) -> Outcome<()> {
    let _ = mkdir(target, Mode::from(0o755));
    match mount(source, target, kind, flags, options) {
        Err(Errno::NODEV) => Err(format!(
            "the kernel has no {kind} file system; give --modules, or another --kernel"
        )
        .into()),
        outcome => outcome.cannot(&format!("mount {kind} on {target}")),
    }
}

/// Creates the folder or the file at `target`, unless it is there. `action` is the caller's, for errors.
pub fn create_mount_point(target: &[u8], wants_folder: bool, action: &str) -> Outcome<()> {
    match stat(target).map(|found| FileType::from_raw_mode(found.st_mode).is_dir()) {
        Ok(has_folder) if has_folder == wants_folder => Ok(()),
        Ok(true) => Err(format!("cannot {action}: that is a folder, and the volume is a file"))?,
        Ok(false) => Err(format!("cannot {action}: that is a file, and the volume is a folder"))?,
        Err(_) if wants_folder => io::create_folders(target),
        Err(_) => io::create_parents(target).and_then(|()| {
            open(target, OFlags::CREATE | OFlags::CLOEXEC, Mode::from(0o644)).map(drop)
        }),
    }
    .cannot(action)
}

/// Polls a condition that the kernel brings about by itself. Returns `false` if that takes too long.
pub fn wait_until(is_met: impl Fn() -> bool) -> bool {
    (0..DEVICE_TIMEOUT_MS / DEVICE_POLL_MS).any(|_| {
        let is_met = is_met();
        if !is_met {
            io::sleep_ms(DEVICE_POLL_MS);
        }
        is_met
    })
}

pub fn wait_for_device(path: &str, drivers: &str) -> Outcome<()> {
    // The node appears a moment before the device can be opened.
    if wait_until(|| open(path, OFlags::CLOEXEC, Mode::empty()).is_ok()) {
        return Ok(());
    }
    Err(format!("{path} has not appeared; the kernel needs {drivers}, built in or in --modules")
        .into())
}
