//! Runs one case of a scenario under a memory limit, and collects the kernel's figures for it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use ebb_cgroup::parse;
use ebb_integration_tests::lab::host::{self, CpuTimer};
use ebb_integration_tests::process::Running;
use ebb_integration_tests::report::Figures;
use ebb_integration_tests::service::{Cgroup, Service};
use ebb_integration_tests::{MIB, product};
use procfs::process::Process;

use crate::cgroups::Cgroups;
use crate::measurement::{Mode, Run, Sample};

const SAMPLE_PERIOD: Duration = Duration::from_millis(200);

/// A scenario at one size.
pub struct Case {
    pub name: String,
    pub title: String,
    pub limit_mib: u64,
    /// Starts the guests through the harness, and drives them until they end.
    pub workload: Box<dyn Fn(&Harness) + Sync>,
}

/// The numbers of pages that have been swapped in and out so far.
#[derive(Clone, Copy)]
struct SwapCounts {
    swapped_in: u64,
    swapped_out: u64,
}

/// Starts the guests of one run under its memory limit, and measures them.
pub struct Harness {
    mode: Mode,
    cgroup: Option<Cgroup>,
    limit_mib: u64,
    pids: Mutex<Vec<i32>>,
    /// The counts at the start of the interval in which swapping is measured.
    swap_at_start: Mutex<Option<SwapCounts>>,
    /// The counts at the end of that interval, if the workload has ended it early.
    swap_at_end: Mutex<Option<SwapCounts>>,
}

impl Harness {
    /// Runs a case once. Without `cgroups` the kernel does not enforce the case's limit, and only
    /// [`Self::check_limit`] and the service's budget hold the guests to it.
    pub fn run(
        case: &Case,
        mode: Mode,
        cgroups: Option<&Cgroups>,
        metrics_addr: Option<&str>,
    ) -> Run {
        let cgroup = cgroups.map(|cgroups| cgroups.make(Some(case.limit_mib)));
        let harness = Self {
            mode,
            cgroup,
            limit_mib: case.limit_mib,
            pids: Mutex::default(),
            swap_at_start: Mutex::default(),
            swap_at_end: Mutex::default(),
        };
        let mut flags = String::new();
        if let Some(address) = metrics_addr {
            flags += &format!("--metrics-addr {address} ");
        }
        if cgroups.is_none() {
            flags += &format!("--budget {}M", case.limit_mib);
        }
        let service = (mode == Mode::Service).then(|| Service::start(&flags));

        harness.begin_counting();
        let cpu = CpuTimer::start();
        let started = Instant::now();
        let is_over = AtomicBool::new(false);
        let (outcome, timeline) = thread::scope(|scope| {
            let sampler = scope.spawn(|| {
                let samples = std::iter::repeat_with(|| {
                    thread::sleep(SAMPLE_PERIOD);
                    harness.sample(started)
                });
                samples.take_while(|_| !is_over.load(SeqCst)).collect::<Vec<_>>()
            });
            // A guest that is killed or finds a corrupt page counts as a failed run. The panic
            // message says which.
            let outcome = catch_unwind(AssertUnwindSafe(|| (case.workload)(&harness)));
            is_over.store(true, SeqCst);
            (outcome, sampler.join().unwrap())
        });

        let mut figures = Figures::default();
        figures.set("seconds", started.elapsed().as_secs_f64());
        figures.set("the host's CPU, s", cpu.seconds());
        let resident = || timeline.iter().map(|sample| sample.resident_mib);
        figures.set("mean resident, MiB", resident().sum::<f64>() / timeline.len().max(1) as f64);
        figures.set("peak resident, MiB", resident().fold(0.0, f64::max));
        figures.set("failed runs", f64::from(u8::from(outcome.is_err())));
        if let Some(service) = service.filter(|_| std::env::var_os("RUST_LOG").is_some()) {
            eprintln!("{}", service.process.log());
        }
        harness.finish(&mut figures);
        Run { case: case.name.clone(), mode, figures, timeline }
    }

    /// Adds the cgroup's figures, and removes the cgroup.
    fn finish(&self, figures: &mut Figures) {
        let Some(cgroup) = &self.cgroup else { return };
        let before = self.swap_at_start.lock().unwrap().expect("a run begins counting");
        let after = self.swap_at_end.lock().unwrap().unwrap_or_else(|| self.swap_counts());
        figures.set_mib("swapped in, MiB", (after.swapped_in - before.swapped_in) * 4096);
        figures.set_mib("swapped out, MiB", (after.swapped_out - before.swapped_out) * 4096);
        figures.set(
            "OOM kills",
            parse::keyed(&cgroup.read("memory.events"), "oom_kill").unwrap() as f64,
        );
        Cgroups::remove(cgroup);
    }

    /// Reads the cgroup's swap counters, or the whole host's on a kernel before 6.13, whose cgroups
    /// lack them.
    fn swap_counts(&self) -> SwapCounts {
        let own = self.cgroup.as_ref().map(|cgroup| cgroup.read("memory.stat")).unwrap_or_default();
        let read = |key| parse::keyed(&own, key).unwrap_or_else(|| host::vmstat(key));
        SwapCounts { swapped_in: read("pswpin"), swapped_out: read("pswpout") }
    }

    /// Starts the interval in which swapping is counted.
    pub fn begin_counting(&self) {
        *self.swap_at_start.lock().unwrap() = Some(self.swap_counts());
    }

    /// Ends the interval in which swapping is counted.
    pub fn end_counting(&self) {
        *self.swap_at_end.lock().unwrap() = Some(self.swap_counts());
    }

    /// Returns the bytes that the guests have in memory, and in swap. Without a cgroup, swap is not
    /// measured.
    fn usage(&self) -> (u64, u64) {
        if let Some(cgroup) = &self.cgroup {
            return (cgroup.amount("memory.current"), cgroup.amount("memory.swap.current"));
        }
        let pids = self.pids.lock().unwrap();
        let sizes = pids.iter().filter_map(|&pid| Process::new(pid).ok()?.statm().ok());
        (sizes.map(|sizes| sizes.resident * procfs::page_size()).sum(), 0)
    }

    fn sample(&self, started: Instant) -> Sample {
        let (resident, swapped) = self.usage();
        let mib = |bytes| (bytes / MIB) as f64;
        let seconds = started.elapsed().as_millis() as f64 / 1e3;
        Sample { seconds, resident_mib: mib(resident), swapped_mib: mib(swapped) }
    }

    /// Without a cgroup to enforce the limit, aborts a run that exceeds it before it exhausts the
    /// host's memory.
    pub fn check_limit(&self) {
        let is_within = self.cgroup.is_some() || self.usage().0 <= self.limit_mib * MIB;
        assert!(
            is_within,
            "the guests hold more than {} MiB, so memory is not coming back",
            self.limit_mib
        );
    }

    /// The flags of `ebb run` that this run needs.
    pub fn flags(&self, name: &str) -> String {
        let mut flags = format!("--name {name}");
        if self.mode == Mode::NoReporting {
            flags += " --no-reporting";
        }
        if let Some(cgroup) = &self.cgroup {
            flags += &format!(" --cgroup {}", cgroup.0.display());
        }
        flags
    }

    /// Starts a built-in guest that waits for a newline on its console (a cue) before each phase.
    pub fn start(&self, name: &str, memory_mib: u64, workload: &str) -> Running {
        let flags = self.flags(name);
        let mut guest =
            product::run(&format!("{flags} --memory {memory_mib}M --workload {workload},cue=on"));
        self.pids.lock().unwrap().push(guest.pid());
        guest.expect("to allocate");
        guest
    }
}
