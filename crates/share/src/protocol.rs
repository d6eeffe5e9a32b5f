//! The messages of the FUSE protocol that the server understands. Fields and flags have the
//! protocol's names.

#![allow(missing_docs)]

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub const MAJOR_VERSION: u32 = 7;
pub const MINOR_VERSION: u32 = 34;
/// The version of Linux 5.4, which was the first with virtio-fs.
pub const OLDEST_MINOR_VERSION: u32 = 31;
pub const ROOT_ID: u64 = 1;

/// The requests that the server carries out. Any other gets `ENOSYS`, and Linux then does without.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::FromRepr, strum::VariantArray)]
#[repr(u32)]
pub enum Opcode {
    Lookup = 1,
    Forget = 2,
    Getattr = 3,
    Setattr = 4,
    Readlink = 5,
    Symlink = 6,
    Mknod = 8,
    Mkdir = 9,
    Unlink = 10,
    Rmdir = 11,
    Rename = 12,
    Link = 13,
    Open = 14,
    Read = 15,
    Write = 16,
    Statfs = 17,
    Release = 18,
    Fsync = 20,
    Flush = 25,
    Init = 26,
    Opendir = 27,
    Readdir = 28,
    Releasedir = 29,
    Fsyncdir = 30,
    Getlk = 31,
    Setlk = 32,
    Setlkw = 33,
    Create = 35,
    Destroy = 38,
    BatchForget = 42,
    Fallocate = 43,
    Readdirplus = 44,
    Rename2 = 45,
    Lseek = 46,
    Syncfs = 50,
}

/// The bits of [`InitIn::flags`].
pub mod feature {
    pub const ASYNC_READ: u32 = 1 << 0;
    pub const POSIX_LOCKS: u32 = 1 << 1;
    pub const ATOMIC_O_TRUNC: u32 = 1 << 3;
    pub const BIG_WRITES: u32 = 1 << 5;
    pub const FLOCK_LOCKS: u32 = 1 << 10;
    pub const AUTO_INVAL_DATA: u32 = 1 << 12;
    pub const DO_READDIRPLUS: u32 = 1 << 13;
    pub const READDIRPLUS_AUTO: u32 = 1 << 14;
    pub const ASYNC_DIO: u32 = 1 << 15;
    pub const PARALLEL_DIROPS: u32 = 1 << 18;
    pub const MAX_PAGES: u32 = 1 << 22;
    pub const HANDLE_KILLPRIV_V2: u32 = 1 << 28;
}

/// The bits of [`SetattrIn::valid`].
pub mod set {
    pub const MODE: u32 = 1 << 0;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const ATIME: u32 = 1 << 4;
    pub const MTIME: u32 = 1 << 5;
    pub const FH: u32 = 1 << 6;
    pub const ATIME_NOW: u32 = 1 << 7;
    pub const MTIME_NOW: u32 = 1 << 8;
}

/// In [`OpenOut::open_flags`], this lets the guest keep what it has cached of the file.
pub const OPEN_KEEP_CACHE: u32 = 1 << 1;
/// In [`TransferIn::transfer_flags`], this marks the writeback of a mapped page.
pub const WRITE_CACHE: u32 = 1;
/// In [`FsyncIn::fsync_flags`], this asks for `fdatasync`.
pub const FSYNC_DATA_ONLY: u32 = 1;
/// In [`LockIn::lock_flags`], this marks a call of `flock`.
pub const LOCK_FLOCK: u32 = 1;

macro_rules! messages {
    ($($(#[$doc:meta])* $name:ident { $($field:ident: $type:ty),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, FromBytes, Immutable, IntoBytes)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }
    )*};
}

messages! {
    /// The start of every request. `pid` is the ID of the calling thread.
    InHeader {
        len: u32, opcode: u32, unique: u64, nodeid: u64, uid: u32, gid: u32, pid: u32, padding: u32
    }

    /// The start of every reply. `error` is 0 or a negated error number.
    OutHeader { len: u32, error: i32, unique: u64 }

    /// The version and the features that the guest offers.
    InitIn { major: u32, minor: u32, max_readahead: u32, flags: u32 }

    /// The version, the features and the limits that the server chooses.
    InitOut {
        major: u32, minor: u32, max_readahead: u32, flags: u32, max_background: u16,
        congestion_threshold: u16, max_write: u32, time_gran: u32, max_pages: u16,
        map_alignment: u16, unused: [u32; 8]
    }

    /// A file's attributes.
    Attr {
        ino: u64, size: u64, blocks: u64, atime: i64, mtime: i64, ctime: i64, atimensec: u32,
        mtimensec: u32, ctimensec: u32, mode: u32, nlink: u32, uid: u32, gid: u32, rdev: u32,
        blksize: u32, flags: u32
    }

    /// What a name leads to. A `nodeid` of 0 says that the name does not exist.
    EntryOut {
        nodeid: u64, generation: u64, entry_valid: u64, attr_valid: u64, entry_valid_nsec: u32,
        attr_valid_nsec: u32, attr: Attr
    }

    /// The reply to `Getattr` and `Setattr`.
    AttrOut { attr_valid: u64, attr_valid_nsec: u32, padding: u32, attr: Attr }

    /// One item of `BatchForget`.
    ForgetOne { nodeid: u64, nlookup: u64 }

    /// New attributes. `valid` says which of them to set.
    SetattrIn {
        valid: u32, padding: u32, fh: u64, size: u64, lock_owner: u64, atime: i64, mtime: i64,
        ctime: i64, atimensec: u32, mtimensec: u32, ctimensec: u32, mode: u32, unused: u32,
        uid: u32, gid: u32, end_padding: u32
    }

    /// The arguments of `Mknod`, before the name.
    MknodIn { mode: u32, rdev: u32, umask: u32, padding: u32 }

    /// The arguments of `Mkdir`, before the name.
    MkdirIn { mode: u32, umask: u32 }

    /// The arguments of `Rename2`, before the two names.
    Rename2In { newdir: u64, flags: u32, padding: u32 }

    /// The arguments of `Open` and `Opendir`.
    OpenIn { flags: u32, open_flags: u32 }

    /// The arguments of `Create`, before the name.
    CreateIn { flags: u32, mode: u32, umask: u32, open_flags: u32 }

    /// A new handle.
    OpenOut { fh: u64, open_flags: u32, padding: u32 }

    /// The arguments of `Flush`, `Release` and `Releasedir`.
    CloseIn { fh: u64, flags: u32, release_flags: u32, lock_owner: u64 }

    /// The arguments of `Read`, `Write`, `Readdir` and `Readdirplus`.
    TransferIn {
        fh: u64, offset: u64, size: u32, transfer_flags: u32, lock_owner: u64, flags: u32,
        padding: u32
    }

    /// The number of bytes written.
    WriteOut { size: u32, padding: u32 }

    /// The arguments of `Fsync` and `Fsyncdir`.
    FsyncIn { fh: u64, fsync_flags: u32, padding: u32 }

    /// The arguments of `Fallocate`.
    FallocateIn { fh: u64, offset: u64, length: u64, mode: u32, padding: u32 }

    /// The arguments of `Lseek`.
    LseekIn { fh: u64, offset: u64, whence: u32, padding: u32 }

    /// The size and the use of a file system.
    StatfsOut {
        blocks: u64, bfree: u64, bavail: u64, files: u64, ffree: u64, bsize: u32, namelen: u32,
        frsize: u32, unused: [u32; 7]
    }

    /// A lock on the bytes from `start` to `end`, both included. `kind` is that of `fcntl`.
    FileLock { start: u64, end: u64, kind: i32, pid: u32 }

    /// The arguments of `Getlk`, `Setlk` and `Setlkw`.
    LockIn { fh: u64, owner: u64, lock: FileLock, lock_flags: u32, padding: u32 }

    /// An entry of a folder, before its name. `off` is the next entry's offset.
    Dirent { ino: u64, off: u64, namelen: u32, kind: u32 }
}
