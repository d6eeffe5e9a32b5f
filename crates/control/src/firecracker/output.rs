//! The files and FIFOs that a client names for the log, the metrics and the console.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Instant;

use anyhow::anyhow;
use ebb_machine::devices::RateLimiter;

/// Opens or creates a file to append to. `what` names the file in an error message.
///
/// A FIFO is opened for reading too, so it needs no reader. Writes never block, so what does not
/// fit in a FIFO is lost.
pub fn open_output(what: &str, path: &Path) -> anyhow::Result<File> {
    let mut options = File::options();
    options.read(true).append(true).create(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    options.open(path).map_err(|error| {
        anyhow!("cannot open the {what} {path:?}: {error}; check the path and its permissions")
    })
}

/// A writer that drops the bytes over a rate limit.
pub struct RateLimitedWriter<W> {
    pub writer: W,
    pub limiter: RateLimiter,
}

impl<W: Write> Write for RateLimitedWriter<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let now = Instant::now();
        let allowed = bytes.iter().take_while(|_| {
            let has_token = self.limiter.blocked_until(now).is_none();
            self.limiter.charge(has_token.into());
            has_token
        });
        self.writer.write_all(&bytes[..allowed.count()]).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
