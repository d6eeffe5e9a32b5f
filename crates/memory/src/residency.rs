//! The kernel's figures for guest RAM.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::fd::AsRawFd;
use std::sync::LazyLock;

use ebb_metrics::Residency;
use linux_raw_sys::general::{PAGE_IS_HUGE, PAGE_IS_PRESENT, page_region, pm_scan_arg};

use crate::GuestRam;
use crate::pages::{PAGE_BYTES, Run};

const PAGEMAP_SCAN: libc::Ioctl = libc::_IOWR::<pm_scan_arg>(b'f' as u32, 16);

impl GuestRam {
    /// Whether any of a run is mapped as 4 KiB pages, or `None` before Linux 6.7.
    pub(crate) fn has_small_pages(&self, run: Run) -> Option<bool> {
        static PAGE_MAP: LazyLock<Option<File>> =
            LazyLock::new(|| File::open("/proc/self/pagemap").ok());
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

    /// What the host's kernel says is behind this RAM.
    ///
    /// `smaps` is read as a stream: a guest can split its RAM into two thousand mappings, and a parser
    /// that keeps them all would let it grow the monitor by megabytes.
    pub fn residency(&self) -> io::Result<Residency> {
        let ours = self.host_base()..self.host_base() + self.end_page() * PAGE_BYTES;
        let mut total = Residency::default();
        let mut is_ours = false;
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
                is_ours = ours.contains(&start);
            } else if is_ours && let Ok(kib) = value.parse::<u64>() {
                let bytes = kib * 1024;
                match key {
                    "Rss:" => total.resident += bytes,
                    "LazyFree:" => total.lazy_free += bytes,
                    "AnonHugePages:" | "ShmemPmdMapped:" => total.huge_pages += bytes,
                    "Swap:" => total.swapped += bytes,
                    // The kernel leaves these out of `Rss`.
                    "Shared_Hugetlb:" | "Private_Hugetlb:" => {
                        total.resident += bytes;
                        total.huge_pages += bytes;
                    }
                    _ => {}
                }
            }
        }
        Ok(total)
    }
}
