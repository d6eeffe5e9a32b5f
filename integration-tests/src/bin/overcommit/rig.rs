//! One run: a memory limit, guests under it, and the kernel's figures for them.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use clap::ValueEnum;
use ebb_cgroup::parse;
use ebb_integration_tests::lab::host::{self, CpuTimer};
use ebb_integration_tests::process::Running;
use ebb_integration_tests::report::Figures;
use ebb_integration_tests::service::{Cgroup, Service};
use ebb_integration_tests::{MIB, product};
use procfs::process::Process;
use serde::{Deserialize, Serialize};

use crate::Args;
use crate::limits::Limits;
use crate::scenarios::Case;

const SAMPLE_PERIOD: Duration = Duration::from_millis(200);

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    /// Guests keep what they free
    NoReporting,
    /// Guests report what they free
    Reporting,
    /// Guests report what they free, and `ebb host` runs
    Service,
}

impl Mode {
    pub fn title(self) -> &'static str {
        match self {
            Self::NoReporting => "no reporting",
            Self::Reporting => "reporting",
            Self::Service => "reporting and ebb host",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    pub resident_mib: f64,
    pub swapped_mib: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub case: String,
    pub mode: Mode,
    pub figures: Figures,
    pub timeline: Vec<Sample>,
}

pub struct Rig {
    mode: Mode,
    cgroup: Option<Cgroup>,
    limit_mib: u64,
    pids: Mutex<Vec<i32>>,
    /// The counts of pages swapped in and out, at the start and at the end of the measured interval.
    marks: Mutex<[Option<[u64; 2]>; 2]>,
}

impl Rig {
    /// Without `limits` there is no cgroup, and the limit is only watched.
    pub fn run(args: &Args, case: &Case, mode: Mode, limits: Option<&Limits>) -> Run {
        let cgroup = limits.map(|limits| limits.make(Some(case.limit_mib)));
        let rig = Self {
            mode,
            cgroup,
            limit_mib: case.limit_mib,
            pids: Mutex::default(),
            marks: Mutex::default(),
        };
        let mut flags = String::new();
        flags
            .extend(args.metrics_addr.as_ref().map(|address| format!("--metrics-addr {address} ")));
        flags.extend(limits.is_none().then(|| format!("--budget {}M", case.limit_mib)));
        let service = (mode == Mode::Service).then(|| Service::start(&flags));

        rig.begin_counting();
        let cpu = CpuTimer::start();
        let started = Instant::now();
        let is_over = AtomicBool::new(false);
        let (outcome, timeline) = thread::scope(|scope| {
            let sampler = scope.spawn(|| {
                let samples = std::iter::repeat_with(|| {
                    thread::sleep(SAMPLE_PERIOD);
                    rig.sample(started)
                });
                samples.take_while(|_| !is_over.load(SeqCst)).collect::<Vec<_>>()
            });
            // A guest that is killed or finds a corrupt page counts as a failed run. The panic
            // message says which.
            let outcome = catch_unwind(AssertUnwindSafe(|| (case.play)(&rig)));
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
        rig.finish(&mut figures);
        Run { case: case.name.clone(), mode, figures, timeline }
    }

    fn finish(&self, figures: &mut Figures) {
        let Some(cgroup) = &self.cgroup else { return };
        let [before, after] =
            self.marks.lock().unwrap().map(|mark| mark.unwrap_or_else(|| self.swap_counts()));
        figures.set_mib("swapped in, MiB", (after[0] - before[0]) * 4096);
        figures.set_mib("swapped out, MiB", (after[1] - before[1]) * 4096);
        figures.set(
            "OOM kills",
            parse::keyed(&cgroup.read("memory.events"), "oom_kill").unwrap() as f64,
        );
        Limits::remove(cgroup);
    }

    /// A cgroup has these counters from Linux 6.13. Before that they are the whole host's.
    fn swap_counts(&self) -> [u64; 2] {
        let own = self.cgroup.as_ref().map(|cgroup| cgroup.read("memory.stat")).unwrap_or_default();
        ["pswpin", "pswpout"]
            .map(|key| parse::keyed(&own, key).unwrap_or_else(|| host::vmstat(key)))
    }

    /// Starts the interval in which swapping is counted.
    pub fn begin_counting(&self) {
        self.marks.lock().unwrap()[0] = Some(self.swap_counts());
    }

    /// Ends the interval in which swapping is counted.
    pub fn end_counting(&self) {
        self.marks.lock().unwrap()[1] = Some(self.swap_counts());
    }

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
        flags.extend((self.mode == Mode::NoReporting).then_some(" --no-reporting"));
        flags
            .extend(self.cgroup.as_ref().map(|cgroup| format!(" --cgroup {}", cgroup.0.display())));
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
