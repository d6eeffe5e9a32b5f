//! The service and its policy, in the simulator.

mod budget;
mod idle;
mod offload;
mod trim;

use std::time::Duration;

use ebb_integration_tests::MIB;
use ebb_integration_tests::lab::host::Lru;
use ebb_integration_tests::simulator::{Driver, Guest, Host, Simulated};
use ebb_reclaim::{Action, Reason};

const LRUS: [Lru; 2] = [Lru::Generations, Lru::Classic];

fn busy(anonymous: u64, hot: u64) -> Guest {
    Guest { size: 1024, anonymous, hot, ..Guest::default() }
}

/// One that hardly runs, and so is trimmed.
fn cached(driver: Driver) -> Guest {
    Guest { file: 400, driver, cpu: Some(1), ..busy(64, 64) }
}

fn host(guests: &[Guest]) -> Host {
    Host::new(Lru::Generations, guests)
}

fn without_swap(guest: Guest) -> Host {
    host(&[guest]).with_swap(0, Duration::ZERO)
}
