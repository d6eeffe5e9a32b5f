//! The system calls that act on guest RAM.
//!
//! Guest RAM is only ever accessed through volatile operations, and the guest can change it at any
//! moment, so no call here can break Rust's memory model. Making sure that the guest loses no data is
//! the job of the [`Discarder`](crate::Discarder).

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::mm::{MlockFlags, mlock_with};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::pages::{BLOCK_PAGES, Block, Run};
use crate::{BLOCK_SIZE, GuestRam, Method};

/// `madvise` advice that never destroys data that the guest has written.
#[derive(Clone, Copy)]
#[repr(i32)]
pub(crate) enum Hint {
    DontDump = libc::MADV_DONTDUMP,
    HugePages = libc::MADV_HUGEPAGE,
    NoHugePages = libc::MADV_NOHUGEPAGE,
    /// On a part of a huge page, this splits it.
    Cold = libc::MADV_COLD,
    PageOut = libc::MADV_PAGEOUT,
    WillNeed = libc::MADV_WILLNEED,
    Populate = libc::MADV_POPULATE_WRITE,
    Collapse = linux_raw_sys::general::MADV_COLLAPSE.cast_signed(),
}

/// Which pages of a run are resident, according to `mincore`.
#[derive(Default)]
pub(crate) struct Presence {
    first_page: usize,
    pages: Vec<u8>,
}

impl Presence {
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

impl GuestRam {
    pub(crate) fn hint(&self, run: Run, hint: Hint) -> io::Result<()> {
        self.madvise(run, hint as i32)
    }

    /// Locks these guest addresses with `MLOCK_ONFAULT`, and returns the number of bytes locked.
    /// The range is rounded out to whole blocks, to keep their huge pages. Pages that the guest
    /// frees are still discarded.
    pub fn lock(&self, addresses: Range<u64>) -> io::Result<u64> {
        let block = |number| usize::try_from(number).unwrap_or(usize::MAX).min(self.blocks());
        let blocks = block(addresses.start / BLOCK_SIZE)..block(addresses.end.div_ceil(BLOCK_SIZE));
        self.runs_of(blocks).try_fold(0, |locked, run| {
            let (start, len) = self.host_range(run);
            // SAFETY: a run lies in guest RAM, and locking changes none of it.
            unsafe { mlock_with(start, len, MlockFlags::ONFAULT) }?;
            Ok(locked + run.bytes())
        })
    }

    fn madvise(&self, run: Run, advice: i32) -> io::Result<()> {
        let (start, len) = self.host_range(run);
        // SAFETY: a run lies in guest RAM, to which no Rust reference exists.
        match unsafe { libc::madvise(start, len, advice) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(crate) fn presence(&self, block: Block) -> Presence {
        self.presence_of(self.block_run(block))
    }

    /// If `mincore` fails, every page counts as resident.
    pub(crate) fn presence_of(&self, run: Run) -> Presence {
        let mut presence = Presence { first_page: run.start, pages: vec![1; run.pages().len()] };
        let (start, len) = self.host_range(run);
        // SAFETY: the kernel writes one byte for each page of the run.
        unsafe { libc::mincore(start, len, presence.pages.as_mut_ptr()) };
        presence
    }
}

/// Makes the system calls that discard guest RAM, in batches where the kernel allows that.
pub(crate) struct RangeDiscarder {
    /// A pidfd for this process. It is dropped once `process_madvise` has refused to discard, as it does
    /// before Linux 6.13.
    process: Option<OwnedFd>,
}

impl RangeDiscarder {
    const RUNS_PER_CALL: usize = 256;

    pub fn new() -> Self {
        Self { process: pidfd_open(getpid(), PidfdFlags::empty()).ok() }
    }

    /// Discards runs with `method`, which their regions must support. Every run is tried, and
    /// `failed` is called for each failure.
    pub fn discard_ranges(
        &mut self,
        ram: &GuestRam,
        runs: &[Run],
        method: Method,
        mut failed: impl FnMut(Run, io::Error),
    ) {
        let advice = match method {
            Method::DontNeed => Some(libc::MADV_DONTNEED),
            Method::Free => Some(libc::MADV_FREE),
            Method::Remove => None,
        };
        for runs in runs.chunks(Self::RUNS_PER_CALL) {
            let done = advice.map_or(0, |advice| self.vectored(ram, runs, advice));
            for &run in &runs[done..] {
                let outcome = match advice {
                    Some(advice) => Self::single(ram, run, advice),
                    None => ram.punch_holes(run),
                };
                outcome.unwrap_or_else(|error| failed(run, error));
            }
        }
    }

    fn single(ram: &GuestRam, run: Run, advice: i32) -> io::Result<()> {
        match ram.madvise(run, advice) {
            // `EINVAL` means that part of the range is mlocked.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                ram.madvise(run, libc::MADV_DONTNEED_LOCKED)
            }
            outcome => outcome,
        }
    }

    /// Discards runs with one `process_madvise` call. Returns how many were discarded in full.
    fn vectored(&mut self, ram: &GuestRam, runs: &[Run], advice: i32) -> usize {
        let Some(process) = self.process.as_ref().filter(|_| runs.len() > 1) else { return 0 };
        let ranges = runs.iter().map(|&run| ram.host_range(run));
        let ranges: Vec<_> =
            ranges.map(|(iov_base, iov_len)| libc::iovec { iov_base, iov_len }).collect();
        let call = |ranges: &[libc::iovec]| {
            let fd = process.as_raw_fd();
            let start = ranges.as_ptr();
            let count = ranges.len();
            // SAFETY: the kernel reads `count` ranges at `start`, and each lies in guest RAM.
            usize::try_from(unsafe {
                libc::syscall(libc::SYS_process_madvise, fd, start, count, advice, 0)
            })
        };
        let Ok(mut advised) = call(&ranges) else {
            // Retry with an empty range, to find out whether the kernel rejects the advice or just
            // this range.
            if call(&[libc::iovec { iov_len: 0, ..ranges[0] }]).is_err() {
                self.process = None;
            }
            return 0;
        };
        let done = |range: &&libc::iovec| {
            advised.checked_sub(range.iov_len).map(|left| advised = left).is_some()
        };
        ranges.iter().take_while(done).count()
    }
}
