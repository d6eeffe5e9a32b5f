//! The kinds of region that guest RAM is made of, and how each is mapped and discarded.

use std::io;
use std::os::fd::OwnedFd;

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, ftruncate, memfd_create};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::hint::Hint;
use crate::pages::Run;
use crate::{Backing, Method};

pub(crate) const PROTECTION: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A contiguous range of guest physical memory.
pub(crate) struct Region {
    pub pages: Run,
    pub kind: Kind,
}

pub(crate) enum Kind {
    /// Private anonymous memory, on transparent huge pages or on 4 KiB pages.
    Anonymous { uses_thp: bool },
    /// A memfd on 4 KiB pages. It is mapped shared, since a private mapping would hold each written
    /// page twice.
    SharedFile(OwnedFd),
    /// A memfd on 2 MiB pages from the hugetlb pool, mapped shared.
    Hugetlb(OwnedFd),
    /// A block of an anonymous region, some of which is mapped from a snapshot. See
    /// [`crate::clone`].
    PrivateFile,
}

impl Kind {
    pub fn new(backing: Backing, bytes: u64) -> io::Result<Self> {
        Ok(match backing {
            Backing::Thp => Self::Anonymous { uses_thp: true },
            Backing::Small => Self::Anonymous { uses_thp: false },
            Backing::Memfd => Self::SharedFile(memory_file(MemfdFlags::empty(), bytes)?),
            Backing::Hugetlb => Self::Hugetlb(hugetlb_file(bytes)?),
        })
    }

    /// Maps the region over `len` bytes at `start`, and returns the flags that it used.
    ///
    /// # Safety
    ///
    /// The range must be the caller's own mapping, which nothing refers to.
    pub unsafe fn map(&self, start: *mut std::ffi::c_void, len: usize) -> io::Result<MapFlags> {
        // `MAP_NORESERVE`, because hugetlb would keep the reservation for an untouched page even
        // after the guest has freed it.
        let flags = MapFlags::FIXED | MapFlags::NORESERVE;
        let private = flags | MapFlags::PRIVATE;
        let shared = flags | MapFlags::SHARED;
        // SAFETY: the caller allows the range to be replaced.
        let mapped = unsafe {
            match self {
                Self::Anonymous { .. } | Self::PrivateFile => {
                    mm::mmap_anonymous(start, len, PROTECTION, private).map(|_| private)
                }
                Self::SharedFile(file) | Self::Hugetlb(file) => {
                    mm::mmap(start, len, PROTECTION, shared, file, 0).map(|_| shared)
                }
            }
        };
        Ok(mapped? - MapFlags::FIXED)
    }

    /// The advice that gives a new mapping of this kind the right page size.
    pub fn page_size_hint(&self) -> Option<Hint> {
        match self {
            Self::Anonymous { uses_thp: true } => Some(Hint::HugePages),
            Self::Anonymous { uses_thp: false } | Self::SharedFile(_) => Some(Hint::NoHugePages),
            Self::Hugetlb(_) | Self::PrivateFile => None,
        }
    }

    pub fn uses_thp(&self) -> bool {
        matches!(self, Self::Anonymous { uses_thp: true }) && crate::host::has_thp()
    }

    /// Whether the kernel can free less than a whole block of this kind of memory.
    pub fn can_discard_pages(&self) -> bool {
        !matches!(self, Self::Hugetlb(_))
    }

    /// Whether `MADV_FREE` works here. The kernel takes it only for private anonymous memory.
    pub fn can_free_lazily(&self) -> bool {
        matches!(self, Self::Anonymous { .. })
    }

    /// The method that frees this kind of memory. A shared file needs a hole punched in it, because
    /// `MADV_DONTNEED` would only unmap its pages.
    pub fn discard_method(&self, lazily: bool) -> Method {
        match self {
            Self::Anonymous { .. } if lazily => Method::Free,
            Self::Anonymous { .. } | Self::PrivateFile => Method::DontNeed,
            Self::SharedFile(_) | Self::Hugetlb(_) => Method::Remove,
        }
    }
}

impl Region {
    /// Frees a run of this region's pages by punching a hole in its file ([`Method::Remove`]).
    pub fn punch_hole(&self, run: Run) -> io::Result<()> {
        let (Kind::SharedFile(file) | Kind::Hugetlb(file)) = &self.kind else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let offset = crate::pages::bytes(run.start - self.pages.start);
        Ok(fallocate(
            file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            offset,
            run.bytes(),
        )?)
    }
}

fn memory_file(flags: MemfdFlags, bytes: u64) -> io::Result<OwnedFd> {
    let file = memfd_create("ebb-guest-ram", flags | MemfdFlags::CLOEXEC)?;
    ftruncate(&file, bytes)?;
    Ok(file)
}

fn hugetlb_file(bytes: u64) -> io::Result<OwnedFd> {
    memory_file(MemfdFlags::HUGETLB | MemfdFlags::HUGE_2MB, bytes)
}

/// Fails unless the hugetlb pool could supply this many bytes at the moment. The test is a mapping
/// without `MAP_NORESERVE`, for which the kernel has to reserve the pages.
pub(crate) fn check_hugetlb_pool(bytes: u64) -> io::Result<()> {
    let file = hugetlb_file(bytes)?;
    let len = bytes.try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel picks the address, and the mapping is gone again before anything uses it.
    unsafe {
        let start =
            mm::mmap(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::SHARED, &file, 0)?;
        Ok(mm::munmap(start, len)?)
    }
}
