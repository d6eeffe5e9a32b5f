//! Arithmetic that the policy's steps share.

use std::time::Duration;

/// What is left of `amount` after `time`, if it halves in each `half_life`.
pub(super) fn decay(amount: f64, time: Duration, half_life: Duration) -> f64 {
    amount * (-time.div_duration_f64(half_life)).exp2()
}

/// Rounds down to a whole number.
#[expect(
    clippy::cast_possible_truncation,
    clippy::cast_sign_loss,
    reason = "the cast saturates, and a fraction of a byte does not matter"
)]
pub(super) fn to_u64(amount: f64) -> u64 {
    amount as u64
}
