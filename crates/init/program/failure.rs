//! Why a request has failed, in words for the user.

use alloc::format;
use alloc::string::String;

use ebb_init::{OWN_FAILURE, Reply, tree};
use rustix::io::Errno;

pub struct Failure {
    /// The exit status that ebb reports for this failure.
    pub status: u8,
    pub message: String,
}

pub type Outcome<T> = Result<T, Failure>;

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self { status: OWN_FAILURE, message }
    }
}

impl From<Failure> for Reply {
    fn from(Failure { status, message }: Failure) -> Self {
        Self::Failed { status, message }
    }
}

impl From<tree::Error> for Failure {
    fn from(error: tree::Error) -> Self {
        error.message(|cause| describe(cause).into()).into()
    }
}

pub fn describe(error: Errno) -> &'static str {
    nc::strerror(error.raw_os_error())
}

pub trait Explain<T> {
    /// Turns an error into "cannot ACTION: CAUSE". If `action` ends in a semicolon and a remedy,
    /// the remedy goes after the cause.
    fn cannot(self, action: &str) -> Outcome<T>;
}

impl<T> Explain<T> for rustix::io::Result<T> {
    fn cannot(self, action: &str) -> Outcome<T> {
        let (action, remedy) = action.split_at(action.rfind("; ").unwrap_or(action.len()));
        self.map_err(|error| format!("cannot {action}: {}{remedy}", describe(error)).into())
    }
}
