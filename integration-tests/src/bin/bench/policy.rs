//! `ebb host`: what its policy achieves, and what it costs.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use clap::ValueEnum;
use ebb_integration_tests::lab::host::{self, Lru, prepare_for_reclaim};
use ebb_integration_tests::lab::{self, Lab};
use ebb_integration_tests::linux;
use ebb_integration_tests::product::run;
use ebb_integration_tests::report::Goal::{AtLeast, AtMost};
use ebb_integration_tests::report::{Figures, Goal, Section};
use ebb_integration_tests::service::Service;
use ebb_integration_tests::simulator::{self, Driver};
use ebb_integration_tests::trials::cold::{BUDGET, HotCold, weights};
use ebb_integration_tests::trials::linux::{Guest, after_a_trim, faults_on_a_disk};

use crate::host::millis;

const LRUS: [(Lru, &str); 2] = [(Lru::Generations, "MGLRU"), (Lru::Classic, "classic")];
const MINUTE: Duration = Duration::from_secs(60);
const IDLE_GUESTS: u32 = 100;

/// A trial that runs in its own lab host.
#[derive(Clone, Copy, ValueEnum)]
pub enum Trial {
    Settle,
    Grow,
    Cache,
    Trim,
    Weights,
    Disk,
    Idle,
}

impl Trial {
    /// Runs the trial. This is called inside the lab host.
    pub fn run(self, is_classic: bool) -> Vec<Figures> {
        let prepare =
            || prepare_for_reclaim(if is_classic { Lru::Classic } else { Lru::Generations });
        match self {
            Self::Settle | Self::Grow => {
                let mut trial = HotCold::start(&prepare(), 384, 96, 288);
                let figures = if matches!(self, Self::Settle) {
                    trial.settle(4 * MINUTE)
                } else {
                    trial.settle(MINUTE / 6);
                    trial.grow(MINUTE)
                };
                trial.finish();
                vec![figures]
            }
            Self::Cache => {
                let parent = prepare();
                let unlocked = Guest::boot(&parent, "unlocked", "--no-code-lock").text_faults();
                let mut guest = Guest::boot(&parent, "locked", "--min-memory 32M");
                guest.fill_cache(400);
                let mut all =
                    vec![guest.reread(MINUTE), guest.outlive_service(), guest.idle(MINUTE)];
                let mut text = Figures::default();
                text.set("text: major faults", guest.text_faults() as f64);
                text.set("text: major faults with --no-code-lock", unlocked as f64);
                all.push(text);
                all
            }
            Self::Trim => after_a_trim(&host::cgroup("guests"), 5 * MINUTE),
            Self::Weights => {
                let parent = prepare();
                ["zipf,size=256M", "stream,size=300M"]
                    .map(|workload| weights(&parent, workload, 32, MINUTE / 3))
                    .into()
            }
            Self::Disk => vec![faults_on_a_disk(&host::cgroup("guests"))],
            Self::Idle => vec![idle_guests(&format!("--cgroup {}", prepare().display()))],
        }
    }

    fn run_in_lab(self, lru: Lru) -> Vec<Figures> {
        let name = self.to_possible_value().unwrap().get_name().to_owned();
        eprintln!("The trial \"{name}\" is running in the lab host");
        let mut lab = Lab::default();
        linux::provide(&mut lab);
        let classic = if lru == Lru::Classic { "--classic" } else { "" };
        serde_json::from_str(&lab.run_self(&format!("--trial {name} {classic}"))).unwrap()
    }

    /// Runs the trial under MGLRU and under the classic LRU, in two lab hosts at once.
    fn on_both(self) -> [(Vec<Figures>, &'static str); 2] {
        let runs = LRUS.map(|(lru, name)| (thread::spawn(move || self.run_in_lab(lru)), name));
        runs.map(|(run, name)| (run.join().unwrap(), name))
    }
}

/// Checks the worst value of each row against its goal.
fn check_goals(section: &mut Section, goals: &[(&str, Goal)]) {
    for &(row, goal) in goals {
        let values = section
            .columns()
            .into_iter()
            .filter_map(|column| Some(section.figure(row, column)?.median));
        let worst = values.reduce(if matches!(goal, AtLeast(_)) { f64::min } else { f64::max });
        section.target(row, worst.unwrap(), goal);
    }
}

fn tabulate(title: &str, trial: Trial, goals: &[(&str, Goal)]) -> Section {
    let mut section = Section::new(title);
    for (all, lru) in trial.on_both() {
        all.iter().for_each(|figures| section.add_all(lru, figures));
    }
    check_goals(&mut section, goals);
    section
}

pub fn hot_set() -> Section {
    let goals = [
        ("held less base, over the hot set", AtMost(1.25)),
        ("refaults, % of the hot set a minute", AtMost(1.0)),
    ];
    tabulate("96 MiB hot in 384 MiB", Trial::Settle, &goals)
}

pub fn growth() -> Section {
    let goals = [
        ("seconds until the back-off", AtMost(3.0)),
        ("charge over the budget, on average", AtMost(1.0)),
    ];
    tabulate("The hot set triples, beyond the budget", Trial::Grow, &goals)
}

pub fn trim() -> Section {
    let mut section = Section::new("Stock Linux, 5 minutes after ebb trim");
    for (figures, name) in
        Trial::Trim.run_in_lab(Lru::Generations).iter().zip(["fragmented", "cached"])
    {
        section.add_all(name, figures);
    }
    let goals =
        [("growth since, MiB", AtMost(8.0)), ("over a fresh guest in the end, MiB", AtMost(32.0))];
    check_goals(&mut section, &goals);
    section
}

pub fn page_cache() -> Section {
    let goals = [
        ("rereading: cache kept, %", AtLeast(95.0)),
        ("kill -9: seconds until released", AtMost(15.0)),
        ("idle: cache given up, %", AtLeast(80.0)),
        ("idle: back with the host, %", AtLeast(80.0)),
        ("idle: OOM kills", AtMost(0.0)),
        ("text: major faults", AtMost(0.0)),
    ];
    tabulate("Stock Linux with 400 MiB of page cache", Trial::Cache, &goals)
}

pub fn sharing() -> Section {
    let mut section = Section::new("Two busy guests under a budget of 256 MiB");
    for (all, lru) in Trial::Weights.on_both() {
        for (figures, workload) in all.iter().zip(["zipf", "stream"]) {
            section.add_all(&format!("{workload}, {lru}"), figures);
        }
    }
    let goals = [
        ("their ratio", AtLeast(2.4)),
        ("their ratio", AtMost(3.6)),
        ("both at most, MiB", AtMost(BUDGET as f64)),
        ("either at least, MiB", AtLeast(32.0)),
    ];
    check_goals(&mut section, &goals);
    section
}

/// The `fleet` scenario in the simulator, for many seeds.
pub fn simulated_fleet() -> Section {
    let mut section = Section::new("fleet in the simulator, for 50 seeds");
    for seed in 1..=50 {
        let reference = simulator::fleet::run(seed, 1, false);
        for (overcommit, has_service) in [(2, true), (4, true), (8, true), (8, false)] {
            let column =
                format!("{overcommit}× {}", if has_service { "ebb host" } else { "no service" });
            let ratios = simulator::fleet::run(seed, overcommit, has_service).ratios(&reference);
            for (row, ratio) in ["mean job", "slowest job", "host CPU"].into_iter().zip(ratios) {
                section.add(row, &column, ratio);
            }
        }
    }
    section
}

pub fn disk_swap() -> Section {
    let mut section =
        Section::new("A Linux guest reads 32 MiB back from swap on a disk that takes 10 ms");
    section.add_all("MGLRU", &Trial::Disk.run_in_lab(Lru::Generations)[0]);
    section
}

/// Measures the service's cost with idle guests, and a metrics scrape every 15 s.
fn idle_guests(flags: &str) -> Figures {
    let start = |_| {
        let mut guest = run(&format!("--memory 64M --workload burst,size=2M,hold=1h {flags}"));
        guest.expect("filled");
        guest
    };
    let _guests: Vec<_> = (0..IDLE_GUESTS).map(start).collect();
    let service = Service::start("");
    service.wait_until("every guest", || service.sum("ebb_guest_up", "") == f64::from(IDLE_GUESTS));
    sleep(MINUTE / 3);
    let cpu = service.process.cpu();
    let started = Instant::now();
    let mut slowest = Duration::ZERO;
    for _ in 0..4 {
        let asked = Instant::now();
        service.scrape();
        slowest = slowest.max(asked.elapsed());
        sleep(MINUTE / 4);
    }
    let mut figures = Figures::default();
    figures.set(
        "% of a core",
        (service.process.cpu() - cpu).div_duration_f64(started.elapsed()) * 100.0,
    );
    figures.set_mib("resident, MiB", service.process.resident());
    figures.set("slowest scrape, ms", millis(slowest));
    figures
}

pub fn cost() -> Section {
    const STEP: &str = "one second with 1,000 simulated guests at work, ms";
    let mut section = Section::new("The service with 100 idle guests");
    if lab::has_kvm() {
        section.add_all("this machine", &idle_guests(""));
    }
    section.add_all("lab host", &Trial::Idle.run_in_lab(Lru::Generations)[0]);

    let guest = simulator::Guest {
        size: 96,
        anonymous: 24,
        hot: 20,
        file: 48,
        driver: Driver::Honest,
        ..Default::default()
    };
    let mut simulated = simulator::Host::new(Lru::Generations, &[guest; 1000]).with_service(None);
    simulated.hardware().cpus = 1000;
    // The first second finds the guests.
    simulated.run(1);
    for _ in 0..8 {
        let before = simulated.effort;
        simulated.run(1);
        section.add(STEP, "this machine", millis(simulated.effort - before));
    }
    let goals = [
        ("% of a core", AtMost(2.0)),
        ("resident, MiB", AtMost(30.0)),
        ("slowest scrape, ms", AtMost(100.0)),
        (STEP, AtMost(5.0)),
    ];
    check_goals(&mut section, &goals);
    section
}
