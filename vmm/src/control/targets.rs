//! The balloon's target: the largest of the operator's value and the leases that have not lapsed.

use std::time::Instant;

use ebb_api::Holder;

#[derive(Default)]
pub struct Targets {
    pub operator: u64,
    leases: [Option<(u64, Instant)>; Holder::ALL.len()],
}

impl Targets {
    /// A lease is an amount and when it lapses.
    pub fn set_lease(&mut self, holder: Holder, lease: Option<(u64, Instant)>) {
        self.leases[holder as usize] = lease;
    }

    pub fn effective(&self, now: Instant) -> u64 {
        self.live(now).map(|(bytes, _)| bytes).fold(self.operator, u64::max)
    }

    pub fn next_lapse(&self, now: Instant) -> Option<Instant> {
        self.live(now).map(|(_, lapses)| lapses).min()
    }

    fn live(&self, now: Instant) -> impl Iterator<Item = (u64, Instant)> {
        self.leases.into_iter().flatten().filter(move |&(_, lapses)| lapses > now)
    }
}
