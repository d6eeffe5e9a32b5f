//! Finding out from the kernel's log whether the OOM killer has ended a process.

use alloc::string::String;

use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags, SeekFrom, open, seek};
use rustix::io::{Errno, read};

/// A read must have room for a whole record.
const RECORD_BYTES: usize = 8192;

/// A position in the kernel's log.
pub struct OomLog(Option<OwnedFd>);

impl OomLog {
    pub fn from_now() -> Self {
        let log = open("/dev/kmsg", OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
        Self(log.ok().filter(|log| seek(log, SeekFrom::End(0)).is_ok()))
    }

    /// Reads on to the end. Returns the kernel's last line about a kill, as far as the name of the process.
    pub fn last_kill(&self) -> Option<String> {
        let mut record = [0; RECORD_BYTES];
        let mut last = None;
        loop {
            let length = match read(self.0.as_ref()?, &mut record) {
                Ok(length @ 1..) => length,
                // Older records have been overwritten.
                Err(Errno::PIPE) => continue,
                _ => return last,
            };
            let text = String::from_utf8_lossy(&record[..length]);
            let line = text.split_once(';').and_then(|(_, line)| line.split_once(" total-vm:"));
            if let Some((line, _)) = line.filter(|(line, _)| line.contains(": Killed process ")) {
                last = Some(line.into());
            }
        }
    }
}
