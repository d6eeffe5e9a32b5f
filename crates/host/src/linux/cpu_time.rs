//! The CPU time of processes and threads.

use std::time::Duration;

fn read_clock(clock: libc::clockid_t) -> Option<Duration> {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `clock_gettime` writes only to `time`, which is a live `timespec`.
    let is_read = unsafe { libc::clock_gettime(clock, &raw mut time) } == 0;
    is_read.then_some(Duration::new(time.tv_sec.try_into().ok()?, time.tv_nsec.try_into().ok()?))
}

/// The CPU time that a process has used.
pub(crate) fn process_cpu(pid: u32) -> Option<Duration> {
    let mut clock = 0;
    // SAFETY: `clock_getcpuclockid` writes only to `clock`, which is a live `clockid_t`.
    let is_found = unsafe { libc::clock_getcpuclockid(pid.try_into().ok()?, &raw mut clock) } == 0;
    read_clock(is_found.then_some(clock)?)
}

/// Runs `work` on this thread, and also returns the CPU time that it took.
pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> (T, Duration) {
    let clock = || read_clock(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or_default();
    let before = clock();
    let result = work();
    (result, clock().saturating_sub(before))
}
