//! Reporting the progress of a conversion, and cancelling it.

use std::io::{self, Read};

/// Follows a conversion.
pub trait Progress {
    /// A step starts, which will read `bytes`, or an unknown amount if that is 0.
    fn begin(&self, step: &str, bytes: u64);

    /// The step has read this much more. An error ends the conversion.
    fn advance(&self, bytes: u64) -> io::Result<()>;
}

/// The [`Progress`] of work that nobody follows or cancels.
pub struct Unwatched;

impl Progress for Unwatched {
    fn begin(&self, _: &str, _: u64) {}

    fn advance(&self, _: u64) -> io::Result<()> {
        Ok(())
    }
}

/// A reader that reports its progress.
pub struct Counted<'a, R>(pub R, pub &'a dyn Progress);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.advance(count as u64).map(|()| count)
    }
}
