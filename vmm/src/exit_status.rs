//! The statuses with which `ebb` exits.

use std::io::{self, ErrorKind, Write};

use ebb_control::config::InvalidConfig;
use ebb_control::init::RequestFailed;
use ebb_init::OWN_FAILURE;

use crate::cli::UsageError;
use crate::detach;
use crate::signals::Interrupted;

/// The status for a guest whose kernel has panicked.
pub const PANICKED: u8 = 3;
/// The status after `--timeout`, which is also that of `timeout`.
pub const TIMED_OUT: u8 = 124;
/// The status that a shell shows for a process that `SIGPIPE` has killed.
const BROKEN_PIPE: u8 = 141;

/// A failure in a clone of a job. Its exit status is 125, as it would have been in the job itself.
#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
pub struct JobFailure(pub anyhow::Error);

/// Prints an error, and returns its exit status. A job's command may itself exit with 1 or 2, so ebb
/// reports its own failures in a job with 125 and above.
pub fn report(error: &anyhow::Error, is_job: bool) -> u8 {
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    {
        // The reader has closed the pipe, as `head` does, which needs no message.
        return BROKEN_PIPE;
    }
    // Standard error may be closed, and there is nowhere else to say so.
    let _ = writeln!(detach::stderr(), "ebb: {error:#}");
    if let Some(Interrupted { signal, .. }) = error.downcast_ref() {
        128 + signal
    } else if is_job {
        error.downcast_ref::<RequestFailed>().map_or(OWN_FAILURE, |failed| failed.status)
    } else if error.is::<JobFailure>() {
        OWN_FAILURE
    } else if error.is::<UsageError>() || error.is::<InvalidConfig>() {
        2
    } else {
        1
    }
}
