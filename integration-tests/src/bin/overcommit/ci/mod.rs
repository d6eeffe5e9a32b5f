//! The `ci` and `density` scenarios: Debian guests run a real job from one shared image, under ebb and its peers.

mod fleet;
mod setup;
mod trial;
mod verdict;

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use clap::ValueEnum;
use ebb_integration_tests::lab::Lab;
use ebb_integration_tests::report::{Figures, Section};
use ebb_integration_tests::{debian, peers, place};

use self::fleet::Fleet;
pub use self::setup::Setup;
use self::trial::Size;
use crate::rig::Limits;
use crate::scenarios::Scenario;
use crate::{Args, lab_results, name};

/// The RAM of the lab host where memory is not short.
const CI_HOST_MIB: u64 = 4096;

/// All the RAM of the host, if that is short. Firecracker's clones get room, so that their cost can be measured.
fn host_mib(scenario: Scenario, is_ebb: bool) -> Option<u64> {
    match scenario {
        Scenario::Density => Some(2048),
        Scenario::Clones if is_ebb => Some(1024),
        _ => None,
    }
}

fn size(args: &Args, scenario: Scenario) -> Size {
    let (guests, idle, watch) = match (scenario, args.short) {
        (Scenario::Density | Scenario::Clones, true) => (2, 0, 0),
        (Scenario::Density, false) => (16, 0, 0),
        (Scenario::Clones, false) => (32, 0, 0),
        (_, true) => (2, 60, 15),
        (_, false) => (4, 120, 60),
    };
    Size {
        guests,
        idle: Duration::from_secs(idle),
        watch: Duration::from_secs(watch),
        awaits_parking: args.short,
    }
}

fn setups(args: &Args, scenario: Scenario) -> Result<Vec<Setup>, &'static str> {
    let can_run = |setup: &Setup| !setup.is_firecracker() || args.firecracker.is_some();
    let can_clone =
        |&setup: &Setup| setup.is_ebb() && setup != Setup::EbbImage || setup.is_firecracker();
    if scenario == Scenario::Clones && !args.setups.iter().all(can_clone) {
        return Err("clones has no setup for QEMU or for --image");
    }
    if !args.setups.is_empty() {
        let can_run = args.setups.iter().all(can_run);
        return can_run.then(|| args.setups.clone()).ok_or("give --firecracker its binary");
    }
    if args.short {
        return Ok(vec![if scenario == Scenario::Clones {
            Setup::EbbBest
        } else {
            Setup::EbbPmem
        }]);
    }
    let is_wanted = |&setup: &Setup| match scenario {
        Scenario::Ci => setup != Setup::EbbBest,
        Scenario::Clones => matches!(setup, Setup::EbbBest | Setup::FirecrackerBest),
        _ => !matches!(setup, Setup::EbbNoSwap | Setup::EbbBest) && setup.unmanaged().is_none(),
    };
    Ok(Setup::value_variants().iter().copied().filter(can_run).filter(is_wanted).collect())
}

/// Runs a scenario with each setup, under `limits` if there are any, and otherwise in a new lab host each time.
pub fn run(
    args: &Args,
    scenario: Scenario,
    limits: Option<&Limits>,
) -> Result<Section, Box<dyn Error>> {
    let (setups, guests) = (setups(args, scenario)?, size(args, scenario).guests);
    let limit = host_mib(scenario, true).unwrap_or_default();
    let mut section = Section::new(&match scenario {
        Scenario::Density => {
            format!("density: {guests} Debian guests of 1 GiB take turns at a job, in {limit} MiB")
        }
        Scenario::Clones => format!(
            "clones: {guests} clones of a Debian guest of 1 GiB take turns at a job, under ebb in {limit} MiB"
        ),
        _ => format!("ci: {guests} Debian guests of 1 GiB run a job, idle, and run it again"),
    });
    for _ in section.rounds(args.rounds.unwrap_or(1)) {
        for &setup in &setups {
            let figures = match limits {
                Some(limits) => run_here(args, scenario, setup, limits),
                None => run_in_lab(args, scenario, setup)?,
            };
            section.add_all(setup.title(), &figures);
        }
    }
    verdict::add_targets(&mut section, &setups, scenario != Scenario::Ci, args.short);
    Ok(section)
}

fn run_here(args: &Args, scenario: Scenario, setup: Setup, limits: &Limits) -> Figures {
    let size = size(args, scenario);
    // A lab host has only that much RAM in all.
    let limit = host_mib(scenario, setup.is_ebb()).filter(|_| !place::is_in_lab());
    let fleet = Fleet::new(setup, limits.make(limit), &args.out, args.firecracker.as_deref());
    let (mut figures, mut passed) = (Figures::default(), 0);
    // A guest that is killed, hangs or fails its job ends the trial. The panic message says which.
    let _ = catch_unwind(AssertUnwindSafe(|| {
        if scenario == Scenario::Density {
            trial::take_turns(&fleet, size.guests, &mut passed, &mut figures);
        } else if scenario == Scenario::Clones {
            trial::clones(&fleet, size.guests, &mut passed, &mut figures);
        } else {
            trial::job_idle_job(&fleet, size, &mut figures);
            passed = size.guests;
        }
    }));
    figures.set(trial::JOBS_FAILED, (size.guests - passed) as f64);
    figures.set(trial::OOM_KILLS, fleet.meter.oom_kills() as f64);
    Limits::remove(&fleet.meter.cgroup);
    figures
}

fn run_in_lab(args: &Args, scenario: Scenario, setup: Setup) -> Result<Figures, Box<dyn Error>> {
    let memory_mib = host_mib(scenario, setup.is_ebb()).unwrap_or(CI_HOST_MIB);
    let (mut lab, mut flags) =
        (Lab { memory_mib, ..Lab::default() }, format!("--setups {}", name(setup)));
    debian::provide(&mut lab);
    if setup == Setup::EbbImage {
        debian::provide_archive(&mut lab);
    }
    if let Some(binary) = args.firecracker.as_ref().filter(|_| setup.is_firecracker()) {
        lab.root.add_program("/bin/firecracker", binary);
        flags += " --firecracker /bin/firecracker";
    } else if !setup.is_ebb() {
        peers::provide_qemu(&mut lab);
    }
    flags.extend(args.short.then_some(" --short"));
    let mut results = lab_results(lab, scenario, &flags)?;
    let section: Section = serde_json::from_value(results["sections"][0].take())?;
    let mut figures = Figures::default();
    section.rows().iter().for_each(|row| figures.set(row, section.median(row, setup.title())));
    Ok(figures)
}
