//! One run of one cell: the guests boot, take their turns at the job, and idle.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::mpsc;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use ebb_integration_tests::arrivals::Turn;
use ebb_integration_tests::debian::{Guest, Launcher, Setup};
use ebb_integration_tests::lab::host::CpuTimer;
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, TIMEOUT};
use serde::{Deserialize, Serialize};

use super::server;

/// A run is stopped once its jobs have taken this many times as long as they did in the reference.
pub const STOP_RATIO: f64 = 10.0;
/// The first jobs share one allowance, since the very first has to read the image.
const FIRST_JOBS: usize = 4;
/// How often a run prints that it is still alive.
const HEARTBEAT: Duration = Duration::from_secs(60);

/// What all cells have in common.
#[derive(Clone, Hash, Serialize, Deserialize)]
pub struct Plan {
    pub seed: u64,
    /// The number of guests, of which one is the server.
    pub guests: usize,
    pub turns: Vec<Turn>,
    /// How long the guests idle after the last job.
    pub idle: Duration,
}

impl Plan {
    pub fn jobs(&self) -> usize {
        self.turns.iter().map(|turn| turn.runners.len()).sum()
    }
}

/// The input of one run. Each run has a process of its own, which gets this as JSON.
#[derive(Serialize, Deserialize)]
pub struct Trial {
    /// The cell's name, for the lines that show progress.
    pub title: String,
    pub plan: Plan,
    pub setup: Setup,
    /// Whether the runners are clones of one guest.
    pub has_clones: bool,
    /// The seconds that each job took in the reference, unless this is the reference.
    pub reference: Option<Vec<f64>>,
}

/// What a run has measured.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// The seconds that each job took, or `None` if it failed. Jobs that never started are left
    /// out.
    pub jobs: Vec<Option<f64>>,
    /// The seconds that each request to the server took, or `None` if it failed.
    pub requests: Vec<Option<f64>>,
    /// Whether the run was stopped for being too slow.
    pub is_stopped: bool,
    /// The host's CPU time from the first gap to the end of the idle time.
    pub cpu_seconds: f64,
    pub major_faults: u64,
    /// How many VMMs the OOM killer has ended, or `None` if the host itself has died or hung.
    pub oom_kills: Option<u64>,
    /// Whether `ebb host` has ended before the run did.
    pub has_lost_service: bool,
    /// The mean memory that a guest costs the host at the end, not counting the shared image.
    pub idle_mib: f64,
    /// The memory that the largest guest other than the server costs the host at the end.
    pub largest_runner_mib: Option<f64>,
    /// What the server, and all guests together, have in swap at the end.
    pub swapped_mib: Option<[f64; 2]>,
}

impl Trial {
    /// Runs the trial, with the guests under `cgroup` and their disks in `folder`.
    pub fn run(&self, cgroup: Cgroup, folder: &Path) -> Outcome {
        // The parent process takes a long silence for a hang. So print a line now and then, even
        // while the host thrashes.
        let title = self.title.clone();
        thread::spawn(move || {
            for seconds in (1..).map(|count| count * HEARTBEAT.as_secs()) {
                sleep(HEARTBEAT);
                eprintln!("{title}: {seconds} s have passed");
            }
        });
        let launcher = Launcher::new(self.setup.clone(), cgroup, folder);
        let service = launcher.start_service();
        let mut outcome = Outcome::default();
        // If a guest cannot boot, no job starts. The panic's message says why.
        if let Ok((server, mut runners)) = catch_unwind(AssertUnwindSafe(|| self.boot(&launcher))) {
            self.measure(&launcher, &mut runners, &mut outcome);
            let meter = &launcher.meter;
            let mib = |bytes: u64| bytes as f64 / MIB as f64;
            outcome.largest_runner_mib =
                runners.iter().map(|runner| meter.of_guest(&runner.cgroup)).max().map(mib);
            let swapped = |cgroup: &Cgroup| mib(cgroup.amount("memory.swap.current"));
            outcome.swapped_mib = Some([swapped(&server.cgroup), swapped(&meter.cgroup)]);
        }
        outcome.oom_kills = Some(launcher.meter.oom_kills());
        if let Some(mut service) = service {
            outcome.has_lost_service = service.process.has_ended();
            if outcome.has_lost_service || std::env::var_os("RUST_LOG").is_some() {
                eprintln!("{}", service.process.log());
            }
        }
        outcome
    }

    /// Returns the server, and the guests that run jobs.
    fn boot(&self, launcher: &Launcher) -> (Guest, Vec<Guest>) {
        let server = server::boot(launcher);
        let snapshot = self.has_clones.then(|| {
            let mut parent = launcher.boot("parent", None);
            parent.run_job(0, TIMEOUT);
            launcher.save(parent)
        });
        let start = |number| {
            eprintln!("{}: starting guest {number} of {}", self.title, self.plan.guests);
            let name = format!("runner-{number}");
            match &snapshot {
                Some(snapshot) => launcher.restore(snapshot, &name),
                None => launcher.boot(&name, None),
            }
        };
        (server, (2..=self.plan.guests).map(start).collect())
    }

    fn measure(&self, launcher: &Launcher, runners: &mut [Guest], outcome: &mut Outcome) {
        let meter = &launcher.meter;
        let faults = meter.major_faults();
        let cpu = CpuTimer::start();
        let (keep_requesting, stop) = mpsc::channel();
        let seed = self.plan.seed;
        let client = thread::spawn(move || server::time_requests(seed, &stop));

        outcome.is_stopped = !self.take_turns(runners, &mut outcome.jobs);
        if !outcome.is_stopped {
            sleep(self.plan.idle);
        }
        drop(keep_requesting);
        outcome.cpu_seconds = cpu.seconds();
        outcome.major_faults = meter.major_faults() - faults;
        outcome.idle_mib = meter.beside_image() as f64 / MIB as f64 / self.plan.guests as f64;
        outcome.requests = client.join().unwrap();
    }

    /// Runs the plan's turns, and adds each job's time to `jobs`. Returns false if the run has been
    /// stopped for being too slow.
    fn take_turns(&self, runners: &mut [Guest], jobs: &mut Vec<Option<f64>>) -> bool {
        let mut spent = 0.0;
        for turn in &self.plan.turns {
            sleep(turn.gap);
            let allowance = self.allowance(jobs.len() + turn.runners.len());
            let limit = allowance.map_or(TIMEOUT, |all| Duration::from_secs_f64(all - spent));
            for (seconds, has_passed) in run_jobs(runners, turn, jobs.len(), limit) {
                spent += seconds;
                jobs.push(has_passed.then_some(seconds));
                let ending = if has_passed { "passed" } else { "did not pass" };
                let done = jobs.len();
                let all = self.plan.jobs();
                eprintln!("{}: job {done} of {all} {ending} in {seconds:.2} s", self.title);
            }
            if allowance.is_some_and(|allowance| spent >= allowance) {
                return false;
            }
        }
        true
    }

    /// The seconds that the first `count` jobs may take together.
    fn allowance(&self, count: usize) -> Option<f64> {
        let reference = self.reference.as_ref()?.iter().take(count.max(FIRST_JOBS));
        Some(STOP_RATIO * reference.sum::<f64>())
    }
}

/// Runs a turn's jobs at once. Returns the seconds that each took, and whether it passed.
fn run_jobs(
    runners: &mut [Guest],
    turn: &Turn,
    jobs_before: usize,
    limit: Duration,
) -> Vec<(f64, bool)> {
    let chosen = runners.iter_mut().enumerate().filter(|(index, _)| turn.runners.contains(index));
    thread::scope(|scope| {
        let mut jobs = Vec::new();
        for ((_, guest), number) in chosen.zip(jobs_before as u64 + 1..) {
            jobs.push(scope.spawn(move || {
                let started = Instant::now();
                // A guest that is killed, hangs or gives a wrong result fails. The panic's message
                // says which.
                let result = catch_unwind(AssertUnwindSafe(|| guest.run_job(number, limit)));
                (started.elapsed().as_secs_f64(), result.is_ok())
            }));
        }
        jobs.into_iter().map(|job| job.join().unwrap()).collect()
    })
}

#[cfg(test)]
mod tests {
    use super::super::cell::Cell;
    use super::*;

    #[test]
    fn jobs_may_take_ten_times_the_reference_and_the_first_four_share_their_allowance() {
        let mut trial = Trial {
            title: String::new(),
            plan: Plan { seed: 1, guests: 2, turns: Vec::new(), idle: Duration::ZERO },
            setup: Cell::REFERENCE.setup(None),
            has_clones: false,
            reference: Some(vec![1.0, 2.0, 1.0, 1.0, 3.0]),
        };
        let allowances = [1, 4, 5].map(|count| trial.allowance(count));
        assert_eq!(allowances, [Some(50.0), Some(50.0), Some(80.0)]);
        trial.reference = None;
        assert_eq!(trial.allowance(5), None);
    }
}
