//! A lease is a setting that expires unless it is renewed, so that a holder that dies leaves
//! nothing behind.

use std::time::Duration;

use strum::{Display, EnumString, VariantArray};
use tokio::time::Instant;

/// A value with an expiry time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Leased<T>(Option<(T, Instant)>);

impl<T: Copy> Leased<T> {
    /// Takes or renews the lease, or with `None` gives it up.
    pub fn set(&mut self, value: Option<T>, time: Duration) {
        self.0 = value.map(|value| (value, Instant::now() + time));
    }

    /// The value, unless the lease has expired.
    pub fn get(&self) -> Option<T> {
        self.live().map(|(value, _)| value)
    }

    /// When the lease will expire, or `None` if it is not in force.
    pub fn expiry(&self) -> Option<Instant> {
        self.live().map(|(_, expiry)| expiry)
    }

    fn live(&self) -> Option<(T, Instant)> {
        self.0.filter(|&(_, expiry)| Instant::now() < expiry)
    }
}

/// Who can hold a lease on a balloon.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Display, EnumString, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Holder {
    /// A trim in progress.
    Trim,
    /// `ebb host`.
    Policy,
}

/// The leases on one balloon.
#[derive(Debug, Default)]
pub struct BalloonLeases([Leased<u64>; Holder::VARIANTS.len()]);

impl BalloonLeases {
    /// Takes or renews a holder's lease. An amount of 0 gives the lease up.
    pub fn set(&mut self, holder: Holder, bytes: u64, time: Duration) {
        self.0[holder as usize].set((bytes > 0).then_some(bytes), time);
    }

    /// The least that the balloon should hold.
    pub fn target(&self) -> u64 {
        self.0.iter().filter_map(Leased::get).max().unwrap_or(0)
    }

    /// When the next lease will expire.
    pub fn next_expiry(&self) -> Option<Instant> {
        self.0.iter().filter_map(Leased::expiry).min()
    }
}
