//! Limits what a VMM can do once its guest has compromised it. `docs/security.md` has the threat
//! model.

mod files;
mod system_calls;

pub use self::files::{Threads, has_landlock, restrict_files};
pub use self::system_calls::{FatalSignalHandler, restrict_system_calls};
