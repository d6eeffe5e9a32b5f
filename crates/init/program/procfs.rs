//! The `/proc` of the init's own PID namespace. The job's `/proc` shows only the job's namespace,
//! so the init keeps a descriptor of its own.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::sync::atomic::{AtomicI32, Ordering::Relaxed};

use rustix::fd::{BorrowedFd, IntoRawFd};
use rustix::fs::{AtFlags, Mode, OFlags, open, openat, statat};
use rustix::io::Result;
use rustix::process::Pid;

use crate::io;

static FOLDER: AtomicI32 = AtomicI32::new(linux_raw_sys::general::AT_FDCWD);

/// Remembers the file system that is mounted on `/proc` now.
pub fn hold() -> Result<()> {
    let folder = open("/proc", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    FOLDER.store(folder.into_raw_fd(), Relaxed);
    Ok(())
}

fn folder() -> BorrowedFd<'static> {
    // SAFETY: the value is `AT_FDCWD`, or a descriptor that no process closes while it still uses
    // this module.
    unsafe { BorrowedFd::borrow_raw(FOLDER.load(Relaxed)) }
}

/// Reads a file by its path relative to `/proc`.
pub fn read(path: &str) -> Result<Vec<u8>> {
    io::read_to_end(openat(folder(), path, OFlags::CLOEXEC, Mode::empty())?)
}

/// Writes to a file by its path relative to `/proc`.
pub fn write(path: &str, text: &str) -> Result<()> {
    let file = openat(folder(), path, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    io::write_all(file, text.as_bytes())
}

/// Reads a file as text, which is empty if the file cannot be read.
pub fn text(path: &str) -> String {
    String::from_utf8_lossy(&read(path).unwrap_or_default()).into_owned()
}

/// Whether a process has begun to exit. It leaves its namespaces before it kills the rest of a PID
/// namespace that it leads.
pub fn is_exiting(pid: Pid) -> bool {
    statat(folder(), format!("{}/ns/mnt", pid.as_raw_pid()), AtFlags::empty()).is_err()
}

/// The contents of `/proc/PID/status`.
pub struct Status(String);

impl Status {
    /// Reads the status of a process or a thread. It has no fields if that is gone.
    pub fn of(id: i32) -> Self {
        Self(text(&format!("{id}/status")))
    }

    pub fn field(&self, name: &str) -> &str {
        let value = self.0.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
        value.unwrap_or_default().trim()
    }

    /// A field that is a set of signals. Signal N is bit N - 1.
    pub fn signals(&self, name: &str) -> u64 {
        u64::from_str_radix(self.field(name), 16).unwrap_or(0)
    }
}
