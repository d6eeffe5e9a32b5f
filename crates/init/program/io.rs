//! Small conveniences for the console, files and timers.

use alloc::string::String;
use alloc::vec::Vec;
use core::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{Mode, OFlags, mkdir, open};
use rustix::io::{Errno, Result, read, write};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

/// The largest file that the init reads is the list of module aliases, which has under 2 MiB.
const MAX_FILE_BYTES: usize = 4 << 20;

pub fn log(message: &str) {
    for part in ["ebb-init: ", message, "\n"] {
        write_to_console(part.as_bytes());
    }
}

pub fn write_to_console(bytes: &[u8]) {
    // SAFETY: the kernel opens the console as this descriptor, and nothing here closes it.
    let _ = write_all(unsafe { rustix::stdio::stdout() }, bytes);
}

pub fn write_to_stderr(bytes: &[u8]) {
    // SAFETY: nothing here closes this descriptor. A helper that the kernel runs lacks it, and has
    // no other file open when it writes its error.
    let _ = write_all(unsafe { rustix::stdio::stderr() }, bytes);
}

pub fn write_all(file: impl AsFd, mut bytes: &[u8]) -> Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[write(&file, bytes)?..];
    }
    Ok(())
}

pub fn write_file(path: &str, contents: &[u8]) -> Result<()> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
    write_all(open(path, flags, Mode::from(0o644))?, contents)
}

/// Reads a file, up to [`MAX_FILE_BYTES`].
pub fn read_file(path: &str) -> Result<Vec<u8>> {
    read_to_end(open(path, OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?)
}

/// Reads a file as text, which is empty if the file cannot be read.
pub fn read_text(path: &str) -> String {
    String::from_utf8_lossy(&read_file(path).unwrap_or_default()).into_owned()
}

pub fn read_to_end(file: OwnedFd) -> Result<Vec<u8>> {
    let mut contents = Vec::new();
    let mut buffer = [0; 4096];
    while contents.len() < MAX_FILE_BYTES
        && let count @ 1.. = read(&file, &mut buffer)?
    {
        contents.extend(&buffer[..count]);
    }
    Ok(contents)
}

/// Creates a folder and its parents, as `mkdir -p` does.
pub fn create_folders(path: &[u8]) -> Result<()> {
    let ends = (1..=path.len()).filter(|&end| path.get(end).is_none_or(|&byte| byte == b'/'));
    ends.map(|end| mkdir(&path[..end], Mode::from(0o755)))
        .find(|outcome| outcome.is_err_and(|error| error != Errno::EXIST))
        .unwrap_or(Ok(()))
}

/// Creates the folders that lead to a file.
pub fn create_parents(path: &[u8]) -> Result<()> {
    create_folders(&path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)])
}

pub fn wait_until_readable(fd: &OwnedFd) {
    let _ = poll(&mut [PollFd::new(fd, PollFlags::IN)], None);
}

pub fn sleep_ms(millis: u32) {
    let _ = poll(&mut [], Some(&Timespec { tv_sec: 0, tv_nsec: i64::from(millis) * 1_000_000 }));
}

/// A non-blocking descriptor that becomes readable after `delay`.
pub fn timer(delay: Duration) -> Result<OwnedFd> {
    let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
    let timer = timerfd_create(TimerfdClockId::Monotonic, flags)?;
    // A value of zero would disarm the timer.
    let it_value = delay.max(Duration::from_nanos(1)).try_into().map_err(|_| Errno::RANGE)?;
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once).map(|_| timer)
}
