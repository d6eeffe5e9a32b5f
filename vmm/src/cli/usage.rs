//! The error for bad usage that clap cannot detect.

/// Arguments that are each valid, but cannot work together. The exit status is 2, or 125 for a job.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct UsageError(pub String);
