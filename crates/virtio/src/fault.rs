//! The mistakes of a driver that stop a device.

/// A driver error that stops the device until it is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// `DRIVER_OK` came without `FEATURES_OK`.
    #[error("the driver started the device without agreeing on features")]
    NotNegotiated,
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
