//! The parts of a tree, and what can go wrong in copying them.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// One step of a depth-first walk. No item has a path, so none can name a place outside the tree.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Item {
    /// Opens a folder. Its entries follow, and then [`Self::End`].
    Folder(Header),
    /// Opens a regular file. [`Self::Data`] and [`Self::Hole`] follow, and then [`Self::End`].
    File(Header),
    /// The next bytes of the open file.
    Data(#[serde(with = "serde_bytes")] Vec<u8>),
    /// This many zeros in the open file.
    Hole(u64),
    /// Closes the open file, or else the innermost folder.
    End,
    /// A symbolic link, and its target.
    Symlink(Header, Vec<u8>),
    /// A device, a socket or a FIFO, which is not copied.
    Skipped,
}

/// The name and the attributes of a file.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Header {
    /// The file's name in its folder. The name of a tree's top item is not used.
    pub name: Vec<u8>,
    /// The permission bits.
    pub mode: u32,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// The modification time, in seconds and nanoseconds since the Unix epoch.
    pub modified: (i64, u32),
}

/// Why a copy has failed.
#[derive(Debug)]
pub struct Error {
    /// What could not be done, with the path.
    action: String,
    cause: Cause,
}

#[derive(Debug)]
pub(super) enum Cause {
    System(Errno),
    Refused(&'static str),
}

impl From<Errno> for Cause {
    fn from(error: Errno) -> Self {
        Self::System(error)
    }
}

impl Error {
    pub(super) fn new(verb: &str, path: &[u8], cause: Cause) -> Self {
        Self { action: format!("cannot {verb} {}", super::quoted(path)), cause }
    }

    /// The message for the user. `describe` gives the text of an error number, which this crate
    /// lacks without the standard library.
    pub fn message(&self, describe: impl FnOnce(Errno) -> String) -> String {
        match self.cause {
            Cause::System(error) => format!("{}: {}", self.action, describe(error)),
            Cause::Refused(reason) => format!("{}: {reason}", self.action),
        }
    }
}
