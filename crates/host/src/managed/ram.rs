//! Finding a guest's RAM in another VMM's process, and moving it to swap and back.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::fs::FileExt;

use anyhow::Context;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

const PAGE_BYTES: u16 = 4096;
const PAGE: u64 = PAGE_BYTES as u64;
/// A run of adjacent mappings that is smaller than this is taken to be the VMM's own memory.
const MIN_RAM: u64 = 32 << 20;
/// RAM is paged in parts of this size, and paging can be stopped only between two parts.
const STEP: u32 = 8 << 20;

const PAGEMAP_PRESENT: u64 = 1 << 63;
const PAGEMAP_SWAPPED: u64 = 1 << 62;
const PAGEMAP_FILE: u64 = 1 << 61;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Backing {
    /// Anonymous or shared memory, all of which can go to swap.
    Memory,
    /// A private mapping of a file, such as a snapshot. Only the pages that the guest has written
    /// to are its own, and other guests may be using the rest.
    PrivateFile,
}

/// At most a [`STEP`] of one mapping.
struct Part {
    addresses: Range<u64>,
    backing: Backing,
}

/// The RAM of a VMM's guest, as it is mapped at one moment. All of its methods block.
pub(super) struct GuestRam<'a> {
    process: &'a Process,
    pidfd: BorrowedFd<'a>,
    parts: Vec<Part>,
}

/// Classifies a mapping, or returns `None` if it cannot be guest RAM. `tmpfs` has the device
/// numbers of the process's tmpfs mounts.
fn backing(mapping: &MemoryMap, tmpfs: &[String]) -> Option<Backing> {
    if !mapping.perms.contains(MMPermissions::WRITE) {
        return None;
    }
    match &mapping.pathname {
        MMapPath::Anonymous | MMapPath::Other(_) => Some(Backing::Memory),
        MMapPath::Path(_) if mapping.perms.contains(MMPermissions::PRIVATE) => {
            Some(Backing::PrivateFile)
        }
        MMapPath::Path(path) => {
            let (major, minor) = mapping.dev;
            let path = path.to_string_lossy();
            let is_memory =
                ["/memfd:", "/dev/zero", "/dev/shm/"].iter().any(|start| path.starts_with(start))
                    || !path.starts_with("/dev/") && tmpfs.contains(&format!("{major}:{minor}"));
            is_memory.then_some(Backing::Memory)
        }
        _ => None,
    }
}

impl<'a> GuestRam<'a> {
    /// Finds the guest's RAM among the process's mappings.
    pub fn find(process: &'a Process, pidfd: BorrowedFd<'a>) -> anyhow::Result<Self> {
        let mounts = process.mountinfo().into_iter().flatten();
        let tmpfs: Vec<_> =
            mounts.filter(|mount| mount.fs_type == "tmpfs").map(|mount| mount.majmin).collect();
        let candidate = |mapping: MemoryMap| {
            let backing = backing(&mapping, &tmpfs)?;
            Some(Part { addresses: mapping.address.0..mapping.address.1, backing })
        };
        let maps = process.maps().context("cannot read its VMM's mappings")?;
        let mappings: Vec<_> = maps.into_iter().filter_map(candidate).collect();

        // In a restored guest, Firecracker maps anonymous memory over each range that the guest
        // gives up. That cuts the RAM into many small mappings, so adjacent ones are measured
        // together.
        let pieces = mappings.chunk_by(|lower, upper| lower.addresses.end == upper.addresses.start);
        let size = |piece: &[Part]| piece[piece.len() - 1].addresses.end - piece[0].addresses.start;
        let mut parts = Vec::new();
        for Part { addresses, backing } in pieces.filter(|piece| size(piece) >= MIN_RAM).flatten() {
            for start in addresses.clone().step_by(STEP as usize) {
                let end = addresses.end.min(start + u64::from(STEP));
                parts.push(Part { addresses: start..end, backing: *backing });
            }
        }
        Ok(Self { process, pidfd, parts })
    }

    /// Moves the guest's own pages to swap, while `should_continue` returns true.
    ///
    /// The scan starts at the address `cursor`, wraps around, and leaves `cursor` where it has
    /// stopped. So pages that have come back from swap are reached again only after all the others.
    pub fn page_out(
        &self,
        cursor: &mut u64,
        mut should_continue: impl FnMut() -> bool,
    ) -> anyhow::Result<()> {
        let (done, rest) =
            self.parts.split_at(self.parts.partition_point(|part| part.addresses.start < *cursor));
        for part in rest.iter().chain(done).take_while(|_| should_continue()) {
            *cursor = part.addresses.end;
            let ranges = match part.backing {
                Backing::Memory => vec![part.addresses.clone()],
                Backing::PrivateFile => self.private_pages(&part.addresses, PAGEMAP_PRESENT)?,
            };
            ranges.iter().try_for_each(|range| self.advise(range, libc::MADV_PAGEOUT))?;
        }
        Ok(())
    }

    /// Reads the guest's pages from swap, while `should_continue` returns true.
    pub fn page_in(&self, mut should_continue: impl FnMut() -> bool) -> anyhow::Result<()> {
        for part in self.parts.iter().take_while(|_| should_continue()) {
            match part.backing {
                Backing::Memory => self.advise(&part.addresses, libc::MADV_WILLNEED)?,
                // Here `MADV_WILLNEED` would read the file, and leave the guest's copies in swap.
                Backing::PrivateFile => self.fault_in(&part.addresses)?,
            }
        }
        Ok(())
    }

    /// Faults swapped pages in, by reading a byte of each through `/proc/PID/mem`.
    fn fault_in(&self, addresses: &Range<u64>) -> anyhow::Result<()> {
        let swapped = self.private_pages(addresses, PAGEMAP_SWAPPED)?;
        if swapped.is_empty() {
            return Ok(());
        }
        let memory = self.open("mem")?;
        for address in swapped.into_iter().flat_map(|range| range.step_by(PAGE_BYTES.into())) {
            // This fails for a page that has been unmapped since, which is then no longer in swap.
            let _ = memory.read_at(&mut [0], address);
        }
        Ok(())
    }

    fn open(&self, name: &str) -> anyhow::Result<File> {
        self.process.open_relative(name).with_context(|| {
            format!("cannot open /proc/{}/{name}; run `ebb host` as root", self.process.pid)
        })
    }

    /// The runs of anonymous pages in `addresses` whose pagemap entries have the bit `state` set.
    fn private_pages(&self, addresses: &Range<u64>, state: u64) -> anyhow::Result<Vec<Range<u64>>> {
        let mut entries = vec![[0; 8]; usize::try_from((addresses.end - addresses.start) / PAGE)?];
        self.open("pagemap")?
            .read_exact_at(entries.as_flattened_mut(), addresses.start / PAGE * 8)
            .context("cannot read its VMM's pagemap")?;
        let mut runs: Vec<Range<u64>> = Vec::new();
        for (index, entry) in (0..).zip(entries) {
            if u64::from_ne_bytes(entry) & (state | PAGEMAP_FILE) != state {
                continue;
            }
            let address = addresses.start + index * PAGE;
            match runs.last_mut() {
                Some(run) if run.end == address => run.end += PAGE,
                _ => runs.push(address..address + PAGE),
            }
        }
        Ok(runs)
    }

    fn advise(&self, addresses: &Range<u64>, advice: libc::c_int) -> anyhow::Result<()> {
        let range = libc::iovec {
            iov_base: std::ptr::without_provenance_mut(addresses.start.try_into()?),
            iov_len: (addresses.end - addresses.start).try_into()?,
        };
        // SAFETY: the kernel only reads `range`, which is live. The addresses in it are in the
        // other process, and `process_madvise` accepts no advice that would change the contents of
        // another process's memory.
        let outcome = unsafe {
            libc::syscall(
                libc::SYS_process_madvise,
                self.pidfd.as_raw_fd(),
                &raw const range,
                1,
                advice,
                0,
            )
        };
        let error = io::Error::last_os_error();
        // `ENOMEM` means that the VMM has unmapped a part of the range since, and the rest has been
        // advised.
        if outcome < 0 && error.raw_os_error() != Some(libc::ENOMEM) {
            return Err(error).context(
                "process_madvise failed; it needs Linux 5.10, and `ebb host` running as root",
            );
        }
        Ok(())
    }
}
