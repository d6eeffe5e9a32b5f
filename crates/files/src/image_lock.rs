//! The lock that a guest holds on the image of a disk or a pmem device.
//!
//! It is an open file description lock. QEMU uses that kind too, so the two exclude each other.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Ranges of a file, as a start and a length. A length of 0 reaches past the end.
const WHOLE_FILE: (i64, i64) = (0, 0);
const FIRST_BYTE: (i64, i64) = (0, 1);
const OTHER_BYTES: (i64, i64) = (1, 0);

/// Locks all of `file` until it is closed. A conflict gives [`io::ErrorKind::WouldBlock`].
pub fn lock_image(file: &File, is_shared: bool) -> io::Result<()> {
    let kind = if is_shared { libc::F_RDLCK } else { libc::F_WRLCK };
    lock_command(file, libc::F_OFD_SETLK, kind, WHOLE_FILE).map(drop)
}

/// Keeps guests from writing to `file` until it is closed. The file does not count as in use, since
/// the clone that reads it as the base of a disk does not need its name.
pub fn lock_base_image(file: &File) -> io::Result<()> {
    lock_command(file, libc::F_OFD_SETLK, libc::F_RDLCK, FIRST_BYTE).map(drop)
}

/// Whether any guest has locked the file at `path`, including a guest of this process.
pub fn is_image_in_use(path: &Path) -> bool {
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let conflict =
        file.and_then(|file| lock_command(&file, libc::F_OFD_GETLK, libc::F_WRLCK, OTHER_BYTES));
    conflict.is_ok_and(|kind| kind != libc::F_UNLCK)
}

/// Runs a lock command of `fcntl`. Returns the kind of lock that the kernel has
/// written back, which for `F_OFD_GETLK` is that of a conflicting lock.
#[expect(unsafe_code, reason = "rustix has no open file description locks")]
fn lock_command(
    file: &File,
    command: libc::c_int,
    kind: libc::c_int,
    (l_start, l_len): (i64, i64),
) -> io::Result<libc::c_int> {
    let mut lock = libc::flock {
        l_type: kind.try_into().map_err(io::Error::other)?,
        l_whence: 0,
        l_start,
        l_len,
        l_pid: 0,
    };
    // SAFETY: both lock commands take a pointer to one `flock`, which outlives the call.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok(lock.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}
