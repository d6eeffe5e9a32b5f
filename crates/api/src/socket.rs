//! Unix sockets at paths of any length, and finding the process that owns an unresponsive socket.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Flock, FlockOffsetType, FlockType, fcntl_getlk};

/// A socket address holds a path of at most this many bytes.
pub const MAX_ADDRESS_BYTES: usize = 107;

fn new_socket(kind: SocketType) -> rustix::io::Result<OwnedFd> {
    net::socket_with(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None)
}

/// Calls `act` with an address for `path`. A path that is too long is reached through a descriptor
/// for its folder, so only the file's own name has to fit.
fn with_address(
    path: &Path,
    act: impl FnOnce(&SocketAddrUnix) -> rustix::io::Result<()>,
) -> rustix::io::Result<()> {
    if path.as_os_str().len() <= MAX_ADDRESS_BYTES {
        return act(&SocketAddrUnix::new(path)?);
    }
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    let (folder, name) = parent.zip(path.file_name()).ok_or(Errno::NAMETOOLONG)?;
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let short_path = Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())).join(name);
    act(&SocketAddrUnix::new(short_path)?)
}

/// A non-blocking stream socket that is bound to `path`, and does not listen yet.
pub fn bind(path: &Path) -> rustix::io::Result<OwnedFd> {
    let socket = new_socket(SocketType::STREAM)?;
    with_address(path, |address| net::bind(&socket, address)).map(|()| socket)
}

/// Connects without blocking. `EAGAIN` means that the listener's backlog is full.
pub fn connect(path: &Path) -> rustix::io::Result<OwnedFd> {
    let socket = new_socket(SocketType::STREAM)?;
    with_address(path, |address| net::connect(&socket, address)).map(|()| socket)
}

/// Whether a live process has a socket bound to `path`.
///
/// The probe is a datagram socket, so connecting to a stream socket fails with `EPROTOTYPE`. It
/// therefore uses no backlog slot, and also detects a socket that is not listening yet.
pub fn is_bound(path: &Path) -> rustix::io::Result<bool> {
    let probe = new_socket(SocketType::DGRAM)?;
    match with_address(path, |address| net::connect(&probe, address)) {
        Err(Errno::CONNREFUSED | Errno::NOENT) => Ok(false),
        // Another user's socket cannot be probed, and is not ours to remove.
        Ok(()) | Err(Errno::PROTOTYPE | Errno::ACCESS) => Ok(true),
        Err(error) => Err(error),
    }
}

/// The offset in the runtime folder at which a socket's owner holds a one-byte shared POSIX lock.
///
/// `SO_PEERCRED` needs a connection, which a stopped process with a full backlog cannot accept.
/// `F_GETLK` still reports the PID of a lock's holder, and the kernel drops the lock when that
/// process exits.
pub fn owner_lock_offset(socket: &Path) -> io::Result<u64> {
    let file = fs::metadata(socket)?;
    // A lock's range must fit in a signed file offset.
    Ok((file.ino() ^ file.dev().rotate_left(40)) & (u64::MAX >> 2))
}

/// The process that holds the lock of [`owner_lock_offset`], for an entry of the runtime folder.
pub(crate) fn owner(entry: &Path) -> Option<i32> {
    let query = Flock {
        start: owner_lock_offset(entry).ok()?,
        length: 1,
        pid: None,
        typ: FlockType::WriteLock,
        offset_type: FlockOffsetType::Set,
    };
    let held = fcntl_getlk(File::open(entry.parent()?).ok()?, &query).ok()??;
    // A lock on a wider range belongs to some other program.
    let is_owner_lock = held.start == query.start && held.length == 1;
    Some(held.pid.filter(|_| is_owner_lock)?.as_raw_pid())
}
