//! The service, its policy and its mechanisms, in the simulator.

mod budget;
mod feedback;
mod fleet;
mod idle;
mod need;
mod trim;

use std::time::Duration;

use ebb_integration_tests::MIB;
use ebb_integration_tests::lab::host::Lru;
use ebb_integration_tests::simulator::{Driver, Guest, Hardware, Host, Job, Simulated};
use ebb_reclaim::{Action, Reason};

const LRUS: [Lru; 2] = [Lru::Generations, Lru::Classic];

/// A guest of 1 GiB with `anonymous` MiB in use, of which it keeps touching `hot` MiB.
fn busy(anonymous: u64, hot: u64) -> Guest {
    Guest { size: 1024, anonymous, hot, ..Guest::default() }
}

/// A guest that hardly uses its CPU, and has a page cache of 400 MiB.
fn cached(driver: Driver) -> Guest {
    Guest { file: 400, driver, cpu: Some(1), ..busy(64, 64) }
}

/// An idle guest that waits for a job.
fn runner() -> Guest {
    Guest { driver: Driver::Honest, ..busy(96, 0) }
}

fn host_with(lru: Lru, budget: u64, guests: &[Guest]) -> Host {
    let host = Host::new(lru, guests).with_service(None);
    host.hardware().budget = budget;
    host
}

fn host(budget: u64, guests: &[Guest]) -> Host {
    host_with(Lru::Generations, budget, guests)
}

/// A budget that no test's guests come near.
const ROOMY: u64 = 1 << 20;

/// A roomy host with `--reclaim-idle 30s`.
fn host_with_reclaim_idle(guests: &[Guest]) -> Host {
    Host::new(Lru::Generations, guests).with_service(Some(Duration::from_secs(30)))
}

fn without_swap(host: Host) -> Host {
    host.hardware().swap = 0;
    host
}

/// A host whose guests have been idle for a minute, with room for all.
fn after_a_minute(guests: &[Guest]) -> Host {
    let mut host = host(ROOMY, guests);
    host.run(60);
    host
}

/// The host memory that all the guests hold, in MiB.
fn total(host: &Host) -> u64 {
    host.guests.iter().map(Simulated::held).sum()
}

/// Runs the CI job in a guest, and returns the seconds that it took.
fn run_job(host: &mut Host, guest: usize) -> f64 {
    host.guests[guest].start_job(Job::CI);
    host.run_until(|host| !host.guests[guest].has_job());
    host.guests[guest].job_times().pop().unwrap()
}
