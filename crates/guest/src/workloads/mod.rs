//! The workloads. Each prints a line as it enters a phase, which tests and benchmarks wait for.

/// Prints a line on an arena's console.
macro_rules! log {
    ($arena:expr, $($line:tt)*) => {
        $arena.system.platform.print(format_args!($($line)*))
    };
}

mod access;
mod freeing;

use ebb_guest_driver::Order;
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::arena::Arena;
use crate::system::size_of_pages;
use crate::{Failure, Kind, Platform, Spec, System};

impl<P: Platform> System<'_, '_, P> {
    /// Runs a workload to its end, if it has one.
    pub fn run(&mut self, spec: &Spec) -> Result<(), Failure> {
        let size = spec.size.unwrap_or(size_of_pages(self.pages.counts().total / 2));
        let uses_single_pages = matches!(spec.kind, Kind::Churn | Kind::Fragment);
        let order = if uses_single_pages { Order::PAGE } else { Order::PAGEBLOCK };
        let arena = &mut Arena::new(self, size, order)?;
        // The seed is fixed, so that two runs do the same work.
        let random = &mut SmallRng::seed_from_u64(1);
        match spec.kind {
            Kind::Burst => freeing::burst(arena, spec),
            Kind::Churn => freeing::churn(arena, spec),
            Kind::Fragment => freeing::fragment(arena, spec, random),
            Kind::HotCold => access::hot_cold(arena, spec),
            Kind::Zipf => access::zipf(arena, spec, random),
            Kind::Stream => access::stream(arena, spec),
            Kind::Probe | Kind::Flood => Err(Failure::NeedsKernel),
        }?;
        self.sleep(spec.linger);
        Ok(())
    }
}
