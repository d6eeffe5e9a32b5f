//! Driver errors that put a device into the `DEVICE_NEEDS_RESET` state.

/// A driver error that stops the device until it is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The driver set `DRIVER_OK` without `FEATURES_OK`.
    #[error("the driver started the device without agreeing on features")]
    NotNegotiated,
    /// A saved state is of another kind of device, or has queues or features that this one lacks.
    #[error("its saved kind, queues or features are not those of the device")]
    StateMismatch,
    /// A queue's size or addresses are invalid.
    #[error("queue {0} has a bad size, or is misaligned or outside RAM")]
    BadQueue(usize),
    /// An available index or a descriptor index is invalid.
    #[error("queue {0} has an index that is out of range")]
    BadIndex(usize),
    /// A descriptor chain is malformed.
    #[error("a request lies outside RAM, never ends, or has no room for its status")]
    BadRequest,
}
