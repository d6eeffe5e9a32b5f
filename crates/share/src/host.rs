//! The host's files, reached in ways that follow no symbolic link.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{
    self, AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, StatxTimestamp,
    Timestamps,
};
use rustix::io::{Errno, Result};

use crate::message::Name;

/// The system calls that the server makes, beyond those that every VMM may make.
pub const SYSTEM_CALLS: &[libc::c_long] = &[
    libc::SYS_fadvise64,
    libc::SYS_fallocate,
    libc::SYS_fchmodat,
    libc::SYS_fchownat,
    libc::SYS_fdatasync,
    libc::SYS_flock,
    libc::SYS_fsync,
    libc::SYS_ftruncate,
    libc::SYS_getdents64,
    libc::SYS_linkat,
    libc::SYS_mkdirat,
    libc::SYS_mknodat,
    libc::SYS_openat2,
    libc::SYS_readlinkat,
    libc::SYS_renameat2,
    libc::SYS_symlinkat,
    libc::SYS_syncfs,
    libc::SYS_unlinkat,
    libc::SYS_utimensat,
];

/// The `fcntl` commands that the server uses.
pub const FCNTLS: &[libc::c_int] = &[libc::F_OFD_GETLK, libc::F_OFD_SETLK];

const BENEATH: ResolveFlags = ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS);
const SET_ID: Mode = Mode::SUID.union(Mode::SGID);
/// Two changes within one tick of the host's clock can give a file the same times.
const CLOCK_TICK: Duration = Duration::from_millis(20);

/// What tells a file from every other that exists at the same time.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Identity {
    pub device: u32,
    pub inode: u64,
    /// The type bits of the mode.
    kind: u32,
}

impl Identity {
    pub fn is_folder(self) -> bool {
        self.kind == libc::S_IFDIR
    }
}

/// A file's attributes on the host.
#[derive(Clone, Copy)]
pub struct Status(pub Statx);

impl Status {
    pub fn of(file: impl AsFd) -> Result<Self> {
        Self::at(file, b"", AtFlags::EMPTY_PATH)
    }

    pub fn of_entry(folder: impl AsFd, name: Name<'_>) -> Result<Self> {
        Self::at(folder, name.bytes(), AtFlags::SYMLINK_NOFOLLOW)
    }

    fn at(folder: impl AsFd, path: &[u8], flags: AtFlags) -> Result<Self> {
        fs::statx(folder, path, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME).map(Self)
    }

    pub fn identity(&self) -> Identity {
        Identity {
            device: self.0.stx_dev_major << 20 | self.0.stx_dev_minor,
            inode: self.0.stx_ino,
            kind: self.kind().as_raw_mode(),
        }
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.0.stx_mode.into())
    }

    pub fn mode(&self) -> Mode {
        Mode::from_raw_mode(self.0.stx_mode.into())
    }

    pub fn is_deleted(&self) -> bool {
        self.0.stx_nlink == 0
    }

    /// The birth time, which tells a file from a deleted one whose inode number it has got. It is 0
    /// if the file system has none, and it changes when an overlay copies a file up.
    pub fn born(&self) -> i64 {
        nanoseconds(self.0.stx_btime)
    }

    pub fn modified(&self) -> i64 {
        nanoseconds(self.0.stx_mtime)
    }

    pub fn changed(&self) -> i64 {
        nanoseconds(self.0.stx_ctime)
    }
}

/// The nanoseconds since the Unix epoch, wrapped to 64 bits.
fn nanoseconds(time: StatxTimestamp) -> i64 {
    time.tv_sec.wrapping_mul(1_000_000_000).wrapping_add(time.tv_nsec.into())
}

/// Whether the next change of a file will give it a time other than this one.
pub fn is_settled(time: i64) -> bool {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    now.cast_signed().abs_diff(time.into()) > CLOCK_TICK.as_nanos()
}

/// Whether a file with this type and mode would give privileges to a user of the host.
pub fn is_privileged(kind: FileType, mode: Mode) -> bool {
    match kind {
        FileType::BlockDevice | FileType::CharacterDevice | FileType::Unknown => true,
        FileType::Directory => false,
        _ => mode.intersects(SET_ID),
    }
}

/// A file of the host, and its attributes at the time when it was found. The descriptor may be an
/// `O_PATH` one, which opens no FIFO or device and can refer to a symbolic link itself.
#[derive(Clone)]
pub struct HostFile {
    pub fd: Arc<OwnedFd>,
    pub status: Status,
}

impl HostFile {
    pub fn new(fd: Arc<OwnedFd>) -> Result<Self> {
        Ok(Self { status: Status::of(&fd)?, fd })
    }

    /// Finds the file at `path` below `folder`.
    pub fn find(folder: impl AsFd, path: &[u8]) -> Result<Self> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Self::new(fs::openat2(folder, path, flags, Mode::empty(), BENEATH)?.into())
    }

    /// Creates and opens a regular file, which must not exist.
    pub fn create(folder: impl AsFd, name: Name<'_>, access: OFlags, mode: Mode) -> Result<Self> {
        let flags = access | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Self::new(fs::openat2(folder, name.bytes(), flags, mode, BENEATH)?.into())
    }

    /// Opens a regular file or a folder, with an open file description of its own.
    pub fn open(&self, access: OFlags) -> Result<OwnedFd> {
        if !matches!(self.status.kind(), FileType::RegularFile | FileType::Directory) {
            return Err(Errno::PERM);
        }
        // Without `O_NONBLOCK`, this would wait for a process that has a lease on the file.
        fs::open(self.proc_path(), access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
    }

    /// Whether the file is in procfs, where the VMM's own memory is a file too.
    pub fn is_in_procfs(&self) -> Result<bool> {
        Ok(fs::fstatfs(&self.fd)?.f_type == fs::PROC_SUPER_MAGIC)
    }

    pub fn set_mode(&self, mode: Mode) -> Result<()> {
        if self.status.kind().is_symlink() {
            return Err(Errno::OPNOTSUPP);
        }
        fs::chmodat(CWD, self.proc_path(), mode, AtFlags::empty())
    }

    pub fn set_times(&self, times: &Timestamps) -> Result<()> {
        fs::utimensat(CWD, self.proc_path(), times, AtFlags::empty())
    }

    pub fn link(&self, folder: impl AsFd, name: Name<'_>) -> Result<()> {
        fs::linkat(CWD, self.proc_path(), folder, name.bytes(), AtFlags::SYMLINK_FOLLOW)
    }

    /// Clears the setuid and setgid bits before the contents change. The kernel would leave them
    /// for a VMM that runs as root.
    pub fn clear_set_id(&self) -> Result<()> {
        let mode = self.status.mode();
        if !mode.intersects(SET_ID) {
            return Ok(());
        }
        match self.set_mode(mode - SET_ID) {
            // The VMM is neither root nor the owner, so the kernel clears the bits.
            Err(Errno::PERM) => Ok(()),
            outcome => outcome,
        }
    }

    /// A path for the calls that take no `O_PATH` descriptor. It leads to the file itself, even if
    /// that is a symbolic link or has been deleted.
    fn proc_path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }
}
