//! The overcommit suite: how many more guests fit, and what they pay for it.

mod cgroups;
mod chart;
mod fleet;
mod harness;
mod measurement;
mod relaunch;
mod results;
mod scenarios;

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use clap::{Parser, ValueEnum};
use ebb_integration_tests::lab::{self, Clock, Lab, host};
use ebb_integration_tests::{linux, product};

use crate::cgroups::Cgroups;
use crate::harness::Harness;
use crate::measurement::{Mode, Run};
use crate::scenarios::Scenario;

/// Runs guests that want more memory than they have, with and without ebb's means, and compares.
/// Prints tables, and writes them with JSON and charts to a folder. The status is 1 if a target is
/// missed.
#[derive(Parser)]
#[command(bin_name = "integration-tests/run overcommit")]
pub struct Args {
    /// What to run [default: everything]
    scenarios: Vec<Scenario>,

    /// Run on this machine, under a cgroup that is delegated to you; "." is the present one
    /// [default: in the lab host]
    #[arg(long, value_name = "PARENT")]
    cgroup: Option<PathBuf>,

    /// What the scenarios other than fleet compare, with commas between [default: all three]
    #[arg(long, value_delimiter = ',')]
    modes: Vec<Mode>,

    /// A Firecracker binary for fleet to measure too
    #[arg(long, value_name = "FILE")]
    firecracker: Option<PathBuf>,

    /// Runs of each mode or cell [default: 5 where a target needs the spread, and otherwise 1]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: Option<u32>,

    /// Smaller guests, one round, and only the targets that do not need more
    #[arg(long)]
    short: bool,

    /// Run workingset and zipf at twice the size, which is the published one, and slow in the lab
    /// host
    #[arg(long, conflicts_with = "short")]
    full_size: bool,

    /// With --cgroup: where `ebb host` serves its metrics, to watch the dashboards by
    #[arg(long, value_name = "HOST:PORT", requires = "cgroup")]
    metrics_addr: Option<String>,

    /// Where the results go
    #[arg(long, value_name = "FOLDER", default_value = "target/overcommit")]
    out: PathBuf,

    /// Run the one trial of fleet that this file describes
    #[arg(long, hide = true, requires = "cgroup")]
    trial: Option<PathBuf>,

    #[command(flatten)]
    fleet: fleet::Options,
}

/// The name that a value has on the command line.
fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().unwrap().get_name().into()
}

fn run_here(args: &Args, scenario: Scenario, cgroups: Option<&Cgroups>) -> Vec<Run> {
    let rounds_of =
        |mode| args.rounds.unwrap_or(if args.short { 1 } else { scenario.rounds(mode) });
    let rounds = rounds_of(Mode::Service);
    let is_wanted = |mode: &&Mode| args.modes.is_empty() || args.modes.contains(mode);
    let mut runs = Vec::new();
    for case in scenario.cases(args) {
        for round in 1..=rounds {
            let modes = scenario.modes().iter().filter(is_wanted);
            for &mode in modes.filter(|&&mode| round <= rounds_of(mode)) {
                eprintln!("{}, round {round} of {rounds}: {}", case.name, mode.title());
                runs.push(Harness::run(&case, mode, cgroups, args.metrics_addr.as_deref()));
            }
        }
    }
    runs
}

fn run_in_lab(args: &Args, scenario: Scenario) -> Result<Vec<Run>, Box<dyn Error>> {
    eprintln!("Starting a lab host for {}", name(scenario));
    let mut lab = Lab { clock: Clock::BENCHMARK, ..Lab::default() };
    if scenario == Scenario::Linux {
        lab.root.add_kernel(lab::Kernel::Cloud);
        lab.root.add(linux::INITRAMFS, linux::root_with_redis().archive());
    }
    let mut flags: String =
        args.modes.iter().map(|&mode| format!(" --modes {}", name(mode))).collect();
    flags.extend(args.rounds.map(|rounds| format!(" --rounds {rounds}")));
    flags.extend(args.full_size.then_some(" --full-size"));
    flags.extend(args.short.then_some(" --short"));
    let setup = format!("{}; {}", host::ADD_SWAP, host::ADD_CGROUP);
    let arguments = format!("{} --cgroup guests --out /out {flags}", name(scenario));
    let mut shell = relaunch::start_lab(lab, &setup);
    relaunch::run_in(&mut shell, &arguments);
    let mut results: serde_json::Value = serde_json::from_str(&shell.run("cat /out/results.json"))?;
    Ok(serde_json::from_value(results["runs"].take())?)
}

fn is_firecracker(binary: &Path) -> bool {
    let version = Command::new(Path::new(".").join(binary)).arg("--version").output();
    version.is_ok_and(|output| output.stdout.starts_with(b"Firecracker"))
}

/// Runs the scenarios that the flags ask for, and returns whether every target is met.
fn run(args: &Args) -> Result<bool, Box<dyn Error>> {
    if let Some((trial, cgroup)) = args.trial.as_ref().zip(args.cgroup.as_ref()) {
        return fleet::run_trial(trial, cgroup, &args.out).map(|()| true);
    }
    fs::create_dir_all(&args.out)
        .map_err(|error| format!("cannot make {:?}: {error}", args.out))?;
    if let Some(binary) = args.firecracker.as_ref().filter(|binary| !is_firecracker(binary)) {
        return Err(format!("{binary:?} is not Firecracker; give --firecracker its binary").into());
    }
    product::binary();
    let cgroups = args.cgroup.as_deref().map(Cgroups::new).transpose()?;
    let mut text = String::new();
    let mut sections = Vec::new();
    let mut all_runs = Vec::new();
    let scenarios =
        if args.scenarios.is_empty() { Scenario::value_variants() } else { &args.scenarios };
    for &scenario in scenarios {
        let shown = sections.len();
        let runs = match scenario {
            Scenario::Fleet => {
                sections.push(fleet::run(args, cgroups.as_ref())?);
                Vec::new()
            }
            Scenario::Runners if lab::has_kvm() => run_here(args, scenario, None),
            _ if cgroups.is_some() => run_here(args, scenario, cgroups.as_ref()),
            Scenario::Runners if !args.short => {
                return Err("runners needs this machine's /dev/kvm; name the other scenarios, or give --short".into());
            }
            _ => run_in_lab(args, scenario)?,
        };
        for case in scenario.cases(args) {
            let runs: Vec<_> = runs.iter().filter(|run| run.case == case.name).collect();
            if runs.is_empty() {
                return Err(format!("{} has none of those --modes", case.name).into());
            }
            chart::draw(&case, &runs, &args.out.join(format!("{}.svg", case.name)))?;
            sections.push(results::tabulate(scenario, &case, &runs));
        }
        let tables: String =
            sections[shown..].iter().map(|section| format!("{section}\n")).collect();
        print!("{tables}");
        text += &tables;
        all_runs.extend(runs);
        let json = serde_json::json!({ "sections": sections, "runs": all_runs });
        fs::write(args.out.join("results.json"), format!("{json}\n"))?;
        fs::write(args.out.join("results.md"), &text)?;
    }
    if !ebb_integration_tests::environment::is_in_lab() {
        eprintln!("The results are in {}", args.out.display());
    }
    Ok(sections.iter().all(|section| section.is_met()))
}

fn main() -> ExitCode {
    let outcome = run(&Args::parse()).inspect_err(|error| eprintln!("overcommit: {error}"));
    if matches!(outcome, Ok(true)) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
