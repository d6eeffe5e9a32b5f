//! How guest RAM is backed and given back, and which combinations cannot work.

use std::io;

use strum::{Display, IntoStaticStr, VariantArray};

use crate::pages::{BLOCK_PAGES, BLOCK_SIZE, PAGE_SIZE};

/// The kind of host memory that backs guest RAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Backing {
    /// Private memory on transparent huge pages.
    #[default]
    Thp,
    /// Private memory on 4 KiB pages.
    Small,
    /// A shared memory file on 4 KiB pages.
    Memfd,
    /// 2 MiB pages from the hugetlb pool.
    Hugetlb,
}

/// How reported memory is discarded. Ballooned memory is never freed lazily.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Display, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Advice {
    /// Immediately, except that blocks which the guest keeps reusing are freed lazily.
    #[default]
    Auto,
    /// Immediately.
    DontNeed,
    /// Lazily, with `MADV_FREE`: the host reclaims the pages under memory pressure.
    Free,
}

/// The settings of a guest's RAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Bytes of RAM.
    pub size: u64,
    /// The kind of host memory behind the RAM.
    pub backing: Backing,
    /// How reported memory is discarded.
    pub advice: Advice,
    /// The most pages that one fault brings in. 0 and 1 turn fault-around off.
    pub fault_around: u32,
}

/// The largest guest: 1 TiB.
const MAX_SIZE: u64 = 1 << 40;

impl Options {
    /// Returns an error if the size is invalid, or if the options cannot work together.
    pub fn check(&self) -> Result<(), Error> {
        let unit = if self.backing == Backing::Hugetlb { BLOCK_SIZE } else { PAGE_SIZE };
        let has_small_pages = matches!(self.backing, Backing::Small | Backing::Memfd);
        if self.size == 0 || self.size > MAX_SIZE {
            Err(Error::SizeOutOfRange)
        } else if !self.size.is_multiple_of(unit) {
            Err(Error::UnalignedSize { backing: self.backing, unit_kib: unit / 1024 })
        } else if self.advice == Advice::Free
            && !matches!(self.backing, Backing::Thp | Backing::Small)
        {
            Err(Error::CannotFreeLazily(self.backing))
        } else if self.fault_around as usize > BLOCK_PAGES {
            Err(Error::WindowTooLarge(self.fault_around))
        } else if self.fault_around > 1 && !has_small_pages {
            Err(Error::FaultAroundOnHugePages(self.backing))
        } else {
            Ok(())
        }
    }
}

/// Why guest RAM could not be set up. Each message ends with the remedy.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages are the documentation")]
pub enum Error {
    #[error("guest memory must be more than 0 and at most 1 TiB; change --memory")]
    SizeOutOfRange,
    #[error("the {backing} backing needs a multiple of {unit_kib} KiB; change --memory")]
    UnalignedSize { backing: Backing, unit_kib: u64 },
    #[error(
        "the kernel cannot free {0} memory lazily; use --advice auto, or --backing thp or small"
    )]
    CannotFreeLazily(Backing),
    #[error("a fault-around window of {0} pages is too large; use at most {BLOCK_PAGES}")]
    WindowTooLarge(u32),
    #[error(
        "--fault-around is for 4 KiB pages, which {0} does not use; add --backing small or memfd"
    )]
    FaultAroundOnHugePages(Backing),
    #[error(
        "the hugetlb pool cannot supply {pages} pages of 2 MiB: {cause}; raise \
         /sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages, or use --backing thp"
    )]
    HugetlbPool { pages: u64, cause: io::Error },
    #[error(
        "cannot map {mib} MiB of guest RAM: {cause}; check `ulimit -v` and vm.overcommit_memory"
    )]
    Map { mib: u64, cause: io::Error },
    #[error(
        "the host does not permit fault-around: {0}; give this user read and write access to \
         /dev/userfaultfd, or leave out --fault-around"
    )]
    FaultAround(io::Error),
}
