//! Limits what a VMM can do once its guest has compromised it. `docs/security.md` has the threat
//! model.

mod files;
mod reach;
mod system_calls;

pub use self::files::{Threads, has_landlock, restrict_files};
pub(crate) use self::reach::Reach;
pub use self::system_calls::{FatalSignalHandler, restrict_system_calls};
