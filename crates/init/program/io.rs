//! Small conveniences for the console, files and timers.

use alloc::vec::Vec;

use rustix::event::{Timespec, poll};
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{Mode, OFlags, open};
use rustix::io::{Result, read, write};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

pub fn log(message: &str) {
    for part in ["ebb-init: ", message, "\n"] {
        write_to_console(part.as_bytes());
    }
}

pub fn write_to_console(bytes: &[u8]) {
    // SAFETY: the kernel opens the console as this descriptor, and nothing here closes it.
    let _ = write_all(unsafe { rustix::stdio::stdout() }, bytes);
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

/// Reads a file, and stops after its first MiB.
pub fn read_file(path: &str) -> Result<Vec<u8>> {
    let file = open(path, OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
    let mut contents = Vec::new();
    let mut buffer = [0; 4096];
    while contents.len() < 1 << 20
        && let count @ 1.. = read(&file, &mut buffer)?
    {
        contents.extend(&buffer[..count]);
    }
    Ok(contents)
}

pub fn sleep_ms(millis: u32) {
    let _ = poll(&mut [], Some(&Timespec { tv_sec: 0, tv_nsec: i64::from(millis) * 1_000_000 }));
}

/// A descriptor that becomes readable after this many seconds.
pub fn timer(seconds: i64) -> Result<OwnedFd> {
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
    let it_value = Timespec { tv_sec: seconds, tv_nsec: 0 };
    let once = Itimerspec { it_interval: Timespec::default(), it_value };
    timerfd_settime(&timer, TimerfdTimerFlags::empty(), &once).map(|_| timer)
}
