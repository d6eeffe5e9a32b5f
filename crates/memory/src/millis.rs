//! The unit of the discarder's timers.

/// Milliseconds since the [`Discarder`](crate::Discarder) was created. Unlike an `Instant`, this
/// can be kept in a zero-filled table.
pub(crate) type Millis = u64;
