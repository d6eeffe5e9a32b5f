//! Finding out which pages of guest RAM are resident, from `mincore`, `smaps` and `pagemap`.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use linux_raw_sys::general::{PAGE_IS_HUGE, PAGE_IS_PRESENT, page_region, pm_scan_arg};
use zerocopy::IntoBytes;

use crate::GuestRam;
use crate::pages::{BLOCK_PAGES, Block, PAGE_BYTES, Run};
use crate::region::Kind;

const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<pm_scan_arg>(b'f' as u32, 16);

/// Bits of an entry in `pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE: u64 = 1 << 61;

static PAGE_MAP: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/pagemap").ok());

/// Host memory behind a guest's RAM, in bytes, as the host's kernel counts it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Residency {
    /// In memory, including lazily freed pages.
    pub resident: u64,
    /// In memory, but the kernel may drop it at no cost.
    pub lazy_free: u64,
    /// In memory as huge pages.
    pub huge_pages: u64,
    /// In swap.
    pub swapped: u64,
}

impl Residency {
    /// Adds one field of the `smaps` entry of a mapping of this `kind`.
    fn add_smaps_field(&mut self, kind: &Kind, field: &str, bytes: u64) {
        match (kind, field) {
            // The kernel leaves hugetlb pages out of `Rss`, and never swaps them.
            (Kind::Hugetlb(_), "Shared_Hugetlb:" | "Private_Hugetlb:") => {
                self.resident += bytes;
                self.huge_pages += bytes;
            }
            (Kind::Hugetlb(_), _) => {}
            // For anonymous memory, `Rss` would include the page cache of a snapshot's memory file,
            // which all of its clones share.
            (Kind::Anonymous { .. }, "Anonymous:") | (Kind::SharedFile(_), "Rss:") => {
                self.resident += bytes
            }
            (_, "Swap:") => self.swapped += bytes,
            (Kind::Anonymous { .. }, "LazyFree:") => self.lazy_free += bytes,
            (Kind::Anonymous { .. }, "AnonHugePages:")
            | (Kind::SharedFile(_), "ShmemPmdMapped:") => self.huge_pages += bytes,
            _ => {}
        }
    }
}

/// Which pages of a run are resident, according to `mincore`.
#[derive(Default)]
pub(crate) struct Mincore {
    first_page: usize,
    pages: Vec<u8>,
}

impl Mincore {
    /// Whether this has an answer for every page of `run`.
    pub fn covers(&self, run: Run) -> bool {
        self.first_page <= run.start && run.end <= self.first_page + self.pages.len()
    }

    /// Whether at least half of a block is resident, which makes it worth a huge page.
    pub fn is_dense(&self, block: Run) -> bool {
        self.count(block) >= BLOCK_PAGES / 2
    }

    pub fn resident_runs(&self) -> impl Iterator<Item = Run> {
        Run::matching(self.first_page, &self.pages, |flags| flags & 1 != 0)
    }

    /// Counts the resident pages of `run`, which must be no longer than a block.
    pub fn count(&self, run: Run) -> usize {
        let pages = &self.pages[run.start - self.first_page..run.end - self.first_page];
        usize::from(pages.iter().map(|flags| u16::from(flags & 1)).sum::<u16>())
    }
}

/// The entries in `pagemap` for a run of pages.
pub(crate) struct PageMap {
    first_page: usize,
    entries: Vec<u64>,
}

impl PageMap {
    /// The number of pages that are mapped. Unlike `mincore`, this leaves out the swap cache.
    pub fn resident(&self) -> usize {
        self.entries.iter().filter(|&entry| entry & PRESENT != 0).count()
    }

    /// The pages that are mapped or in swap.
    pub fn populated_runs(&self) -> impl Iterator<Item = Run> {
        Run::matching(self.first_page, &self.entries, |entry| entry & (PRESENT | SWAPPED) != 0)
    }

    /// The pages that are mapped, and are not page cache.
    pub fn private_runs(&self) -> impl Iterator<Item = Run> {
        Run::matching(self.first_page, &self.entries, |entry| entry & (PRESENT | FILE) == PRESENT)
    }

    pub fn swapped_runs(&self) -> impl Iterator<Item = Run> {
        Run::matching(self.first_page, &self.entries, |entry| entry & SWAPPED != 0)
    }
}

impl GuestRam {
    pub(crate) fn mincore_block(&self, block: Block) -> Mincore {
        self.mincore(self.block_run(block))
    }

    /// Calls `mincore` on a run. If the call fails, every page counts as resident.
    pub(crate) fn mincore(&self, run: Run) -> Mincore {
        let mut mincore = Mincore { first_page: run.start, pages: vec![1; run.pages().len()] };
        let (start, len) = self.host_range(run);
        // SAFETY: the kernel writes one byte for each page of the run.
        unsafe { libc::mincore(start, len, mincore.pages.as_mut_ptr()) };
        mincore
    }

    /// Reads a run's entries in `pagemap`. Returns `None` if that fails, as in a jail without
    /// /proc.
    pub(crate) fn page_map(&self, run: Run) -> Option<PageMap> {
        let mut entries = vec![0u64; run.pages().len()];
        let offset = self.host_range(run).0 as usize / PAGE_BYTES * size_of::<u64>();
        PAGE_MAP.as_ref()?.read_exact_at(entries.as_mut_bytes(), offset as u64).ok()?;
        Some(PageMap { first_page: run.start, entries })
    }

    /// Whether no page of a run is in memory or in swap. It is `false` if that cannot be found out.
    pub(crate) fn is_unpopulated(&self, run: Run) -> bool {
        self.page_map(run)
            .is_some_and(|map| map.entries.iter().all(|entry| entry & (PRESENT | SWAPPED) == 0))
    }

    /// Whether any of a run is mapped as 4 KiB pages, or `None` before Linux 6.7.
    pub(crate) fn has_small_pages(&self, run: Run) -> Option<bool> {
        let (start, len) = self.host_range(run);
        let mut found = page_region { start: 0, end: 0, categories: 0 };
        let mut scan = pm_scan_arg {
            size: size_of::<pm_scan_arg>() as u64,
            flags: 0,
            start: start as u64,
            end: start as u64 + len as u64,
            walk_end: 0,
            vec: (&raw mut found) as u64,
            vec_len: 1,
            max_pages: 1,
            category_inverted: PAGE_IS_HUGE.into(),
            category_mask: (PAGE_IS_PRESENT | PAGE_IS_HUGE).into(),
            category_anyof_mask: 0,
            return_mask: PAGE_IS_PRESENT.into(),
        };
        // SAFETY: the request takes this type, and writes at most the one region that it points to.
        let regions =
            unsafe { libc::ioctl(PAGE_MAP.as_ref()?.as_raw_fd(), PAGEMAP_SCAN, &raw mut scan) };
        (regions >= 0).then_some(regions > 0)
    }

    /// Measures the host memory behind this RAM.
    ///
    /// `smaps` is read as a stream: a guest can split its RAM into two thousand mappings, and a
    /// parser that keeps them all would let it grow the VMM by megabytes.
    pub fn residency(&self) -> io::Result<Residency> {
        let ours = self.host_base()..self.host_base() + self.end_page() * PAGE_BYTES;
        let mut total = Residency::default();
        let mut region = None;
        for line in BufReader::new(File::open("/proc/self/smaps")?).split(b'\n') {
            let line = line?;
            let line = String::from_utf8_lossy(&line);
            let mut words = line.split_ascii_whitespace();
            let (Some(key), Some(value)) = (words.next(), words.next()) else { continue };
            if let Some((start, _)) = key.split_once('-') {
                let start = usize::from_str_radix(start, 16).map_err(io::Error::other)?;
                if start >= ours.end {
                    break;
                }
                region = start
                    .checked_sub(ours.start)
                    .and_then(|offset| self.find_region(offset / PAGE_BYTES));
            } else if let Some((region, kib)) = region.zip(value.parse::<u64>().ok()) {
                total.add_smaps_field(&region.kind, key, kib * 1024);
            }
        }
        Ok(total)
    }
}
