//! The `madvise` advice that leaves the contents of guest RAM as they are.

/// `madvise` advice that never destroys data that the guest has written.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Hint {
    DontDump = libc::MADV_DONTDUMP,
    HugePages = libc::MADV_HUGEPAGE,
    NoHugePages = libc::MADV_NOHUGEPAGE,
    /// `MADV_COLD`. It is used for its side effect: given a part of a huge page, the kernel splits
    /// that huge page.
    Cold = libc::MADV_COLD,
    PageOut = libc::MADV_PAGEOUT,
    WillNeed = libc::MADV_WILLNEED,
    Populate = libc::MADV_POPULATE_WRITE,
    Collapse = linux_raw_sys::general::MADV_COLLAPSE.cast_signed(),
}
