//! The lock that a guest holds on the image of a disk or a pmem device.
//!
//! It is an open file description lock. QEMU uses that kind too, so the two exclude each other.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Locks all of `file` until it is closed. A conflict gives [`io::ErrorKind::WouldBlock`].
pub fn lock_image(file: &File, is_shared: bool) -> io::Result<()> {
    let kind = if is_shared { libc::F_RDLCK } else { libc::F_WRLCK };
    lock_command(file, libc::F_OFD_SETLK, kind).map(drop)
}

/// Whether any guest has locked the file at `path`, including a guest of this process.
pub fn is_image_in_use(path: &Path) -> bool {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let conflict = file.and_then(|file| lock_command(&file, libc::F_OFD_GETLK, libc::F_WRLCK));
    conflict.is_ok_and(|kind| kind != libc::F_UNLCK)
}

/// Runs a lock command of `fcntl` on the whole file. Returns the kind of lock that the kernel has
/// written back, which for `F_OFD_GETLK` is that of a conflicting lock.
#[expect(unsafe_code, reason = "rustix has no open file description locks")]
fn lock_command(file: &File, command: libc::c_int, kind: libc::c_int) -> io::Result<libc::c_int> {
    let mut whole_file = libc::flock {
        l_type: kind.try_into().map_err(io::Error::other)?,
        l_whence: 0,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    // SAFETY: both lock commands take a pointer to one `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut whole_file) } {
        0 => Ok(whole_file.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
