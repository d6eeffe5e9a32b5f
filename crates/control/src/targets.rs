//! The balloon's target: the largest of the operator's value and the leases that have not expired.

use std::time::Instant;

use ebb_api::Holder;
use strum::VariantArray;

#[derive(Default)]
pub struct Targets {
    pub operator: u64,
    leases: [Option<(u64, Instant)>; Holder::VARIANTS.len()],
}

impl Targets {
    /// A lease is an amount and when it expires.
    pub fn set_lease(&mut self, holder: Holder, lease: Option<(u64, Instant)>) {
        self.leases[holder as usize] = lease;
    }

    pub fn effective(&self, now: Instant) -> u64 {
        self.live(now).map(|(bytes, _)| bytes).fold(self.operator, u64::max)
    }

    pub fn next_expiry(&self, now: Instant) -> Option<Instant> {
        self.live(now).map(|(_, expires)| expires).min()
    }

    fn live(&self, now: Instant) -> impl Iterator<Item = (u64, Instant)> {
        self.leases.into_iter().flatten().filter(move |&(_, expires)| expires > now)
    }
}
