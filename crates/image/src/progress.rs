//! Reporting the progress of a conversion, and cancelling it.

use std::io::{self, Read};

/// Receives the progress of a conversion, and can cancel it.
pub trait Progress {
    /// Called when a step starts. `bytes` is how much the step will read, or 0 if that is unknown.
    fn begin(&self, step: &str, bytes: u64);

    /// Called when the step has read `bytes` more. Returning an error cancels the conversion.
    fn advance(&self, bytes: u64) -> io::Result<()>;
}

/// A [`Progress`] that shows nothing and never cancels.
pub struct NoProgress;

impl Progress for NoProgress {
    fn begin(&self, _: &str, _: u64) {}

    fn advance(&self, _: u64) -> io::Result<()> {
        Ok(())
    }
}

/// A reader that reports each read to a [`Progress`].
pub struct ProgressReader<'a, R>(pub R, pub &'a dyn Progress);

impl<R: Read> Read for ProgressReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.advance(count as u64).map(|()| count)
    }
}
