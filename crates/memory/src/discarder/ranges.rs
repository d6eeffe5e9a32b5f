//! The system calls that discard ranges of guest RAM.
//!
//! They destroy whatever the ranges hold. The caller must make sure that the guest has given those
//! pages up and cannot have reused them.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::process::{PidfdFlags, getpid, pidfd_open};

use crate::pages::Run;
use crate::{GuestRam, Method};

/// Makes the system calls that discard guest RAM, in batches where the kernel allows that.
pub(super) struct RangeDiscarder {
    /// A pidfd for this process. It is dropped once `process_madvise` has refused to discard, as it
    /// does before Linux 6.13.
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

    /// Discards one run with `madvise`.
    fn single(ram: &GuestRam, run: Run, advice: i32) -> io::Result<()> {
        match ram.madvise(run, advice) {
            // `EINVAL` means that part of the range is mlocked, which needs advice of its own.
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
        // The call returns a number of bytes, and may have stopped before the last range.
        let mut done = 0;
        for range in &ranges {
            let Some(left) = advised.checked_sub(range.iov_len) else { break };
            advised = left;
            done += 1;
        }
        done
    }
}
