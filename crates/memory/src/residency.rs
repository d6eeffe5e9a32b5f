//! The kernel's figures for guest RAM.

use std::fs::File;
use std::io::{self, BufRead, BufReader};

use ebb_metrics::Residency;

use crate::GuestRam;
use crate::pages::PAGE_BYTES;

impl GuestRam {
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
