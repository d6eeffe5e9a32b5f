//! What a monitor that its guest has taken over can still do. `docs/security.md` has the threat model.

mod files;
mod system_calls;

pub use self::files::{has_landlock, restrict_files};
pub use self::system_calls::restrict_system_calls;
