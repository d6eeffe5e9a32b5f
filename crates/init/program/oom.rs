//! Finding out from the kernel's log whether the OOM killer has ended a process.

use alloc::string::String;

use rustix::fd::OwnedFd;
use rustix::fs::{Mode, OFlags, SeekFrom, open, seek};
use rustix::io::{Errno, read};

/// The size of the buffer for `/dev/kmsg`, which refuses a read that has no room for a whole
/// record.
const RECORD_BYTES: usize = 8192;

/// A position in the kernel's log.
pub struct OomLog(Option<OwnedFd>);

impl OomLog {
    /// Opens the log at its end. If that fails, no kill is ever found.
    pub fn from_now() -> Self {
        let log = open("/dev/kmsg", OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty());
        Self(log.ok().filter(|log| seek(log, SeekFrom::End(0)).is_ok()))
    }

    /// Reads the new records, and returns the last one about an OOM kill, cut off after the name of
    /// the process.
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
