//! How root's service finds and reaches a VMM, whatever its user, root folder and namespaces.
//!
//! Each VMM listens on a socket that it has unlinked, and keeps an `O_PATH` descriptor of that under
//! a fixed number. So `/proc/PID/fd` shows which processes are VMMs, and has a path to each one's
//! socket. Only the VMM's user and root may follow it.

use std::path::PathBuf;

use crate::Name;

/// The number of the descriptor.
pub const DESCRIPTOR: i32 = 0xeb;
/// What follows the guest's name in the name that the socket had.
pub const SUFFIX: &str = ".ebb-vmm";

/// The path of a VMM's socket.
pub fn socket_of(pid: u32) -> PathBuf {
    format!("/proc/{pid}/fd/{DESCRIPTOR}").into()
}

/// The name that a process gives its guest, or `None` if it is not a VMM that this user may see. This
/// does not touch the file system that the process has chosen.
pub fn name_of(pid: u32) -> Option<Name> {
    let target = socket_of(pid).read_link().ok()?;
    target.file_name()?.to_str()?.strip_suffix(" (deleted)")?.strip_suffix(SUFFIX)?.parse().ok()
}
