//! The `fleet` scenario in the simulator, where a run takes a second and not ten minutes.

use super::{Driver, Guest, Hardware, Host, Job};
use crate::arrivals::turns;
use crate::lab::host::Lru;

const GUESTS: usize = 8;
const JOBS: usize = 24;
/// What the lab host's kernel and programs take of its RAM, in MiB.
const HOST_MIB: u64 = 170;
/// How long the guests idle after the last job, in seconds.
const IDLE_TIME: u64 = 120;

/// What a run has measured.
pub struct Outcome {
    /// The seconds that each job took.
    pub jobs: Vec<f64>,
    /// The host's CPU time from the first gap to the end.
    pub cpu_seconds: f64,
    /// The host, as the run has left it.
    pub host: Host,
}

impl Outcome {
    /// The mean job time, the worst slowdown of one job, and the CPU time, each relative to a
    /// reference run.
    pub fn ratios(&self, reference: &Self) -> [f64; 3] {
        let slowest = self.jobs.iter().zip(&reference.jobs).map(|(job, reference)| job / reference);
        [
            self.jobs.iter().sum::<f64>() / reference.jobs.iter().sum::<f64>(),
            slowest.fold(0.0, f64::max),
            self.cpu_seconds / reference.cpu_seconds,
        ]
    }
}

/// Runs the scenario with or without `ebb host`, on a host whose RAM is the guests' total size
/// divided by `overcommit`.
pub fn run(seed: u64, overcommit: u64, has_service: bool) -> Outcome {
    // The guests start with nothing, and grow as they boot.
    let guest = Guest { size: 1024, image: 105, driver: Driver::Honest, ..Guest::default() };
    let mut host = Host::new(Lru::Generations, &[guest; GUESTS]);
    let ram = GUESTS as u64 * 1024 / overcommit - HOST_MIB;
    *host.hardware() = Hardware {
        cpus: 1,
        budget: ram - ram / 18,
        ram: Some(ram),
        compressed: 29,
        ..Hardware::default()
    };
    if has_service {
        host = host.with_service(None);
    }
    for guest in 0..GUESTS {
        let is_server = guest == GUESTS - 1;
        let mut booting = host.guests[guest].guest();
        booting.anonymous = if is_server { 112 } else { 94 };
        booting.cpu = Some(100);
        booting.request_period = if is_server { 3 } else { 0 };
        drop(booting);
        host.run(2);
        host.guests[guest].guest().cpu = None;
    }

    let cpu_before = host.cpu_seconds();
    let mut jobs = Vec::new();
    for turn in turns(seed, GUESTS - 1, JOBS) {
        let start = host.now + turn.gap;
        host.run_until(|host| host.now >= start);
        turn.runners.iter().for_each(|&runner| host.guests[runner].start_job(Job::CI));
        host.run_until(|host| !host.guests.iter().any(|guest| guest.has_job()));
        jobs.extend(
            turn.runners.iter().filter_map(|&runner| host.guests[runner].job_times().pop()),
        );
    }
    host.run(IDLE_TIME);
    Outcome { jobs, cpu_seconds: host.cpu_seconds() - cpu_before, host }
}
