//! The `fleet` scenario: what overcommit costs the jobs of Debian guests, under ebb and its peers.

mod cell;
mod plot;
mod results;
mod server;
mod testbed;
mod trial;

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use clap::value_parser;
use ebb_integration_tests::report::Section;
use ebb_integration_tests::{arrivals, debian};

use self::cell::{Cell, Column, Pages};
use self::results::Results;
use self::testbed::Testbed;
pub use self::testbed::run_trial;
use self::trial::{Plan, Trial};
use crate::Args;
use crate::cgroups::Cgroups;

#[derive(clap::Args)]
#[command(next_help_heading = "Options of fleet")]
pub struct Options {
    /// Who runs the guests, with commas between [default: the first four, and firecracker if given
    /// its binary]
    #[arg(long, value_delimiter = ',')]
    columns: Vec<Column>,

    /// The guests' memory over the host's, with commas between; at 1 there is room for all.
    /// With --short the default is 2
    #[arg(long, value_name = "TIMES", value_delimiter = ',', default_value = "1,2,4,8,16,32")]
    #[arg(default_value_if("short", "true", "2"))]
    #[arg(value_parser = value_parser!(u32).range(1..=64))]
    overcommit: Vec<u32>,

    /// The seed of the jobs' arrivals
    #[arg(long, default_value_t = 1)]
    seed: u64,

    /// The number of guests, of which one is the server [default: 8, or 2 with --short]
    #[arg(long, value_parser = value_parser!(u16).range(2..))]
    guests: Option<u16>,

    /// The number of jobs [default: 3 for each guest, or 1 with --short]
    #[arg(long, value_parser = value_parser!(u16).range(1..))]
    jobs: Option<u16>,

    /// The pages of the peers' guests, with commas between; the plot has the faster [default: huge
    /// up to 4 times, then small]
    #[arg(long, value_name = "SIZE", value_delimiter = ',')]
    peer_pages: Vec<Pages>,

    /// Keep the runs that earlier commands have made of these cells, and add only those that are
    /// missing
    #[arg(long)]
    resume: bool,
}

fn plan(args: &Args) -> Plan {
    let Options { seed, guests, jobs, .. } = args.fleet;
    let guests = guests.map_or(if args.short { 2 } else { 8 }, usize::from);
    let jobs = jobs.map_or(if args.short { 1 } else { 3 * guests }, usize::from);
    let idle = Duration::from_secs(if args.short { 10 } else { 120 });
    Plan { seed, guests, turns: arrivals::turns(seed, guests - 1, jobs), idle }
}

/// The cells that the flags ask for, with the most overcommitted, which take longest, first.
fn cells(args: &Args) -> Result<Vec<Cell>, &'static str> {
    let mut columns = args.fleet.columns.clone();
    if columns.is_empty() {
        columns.extend([Column::Service, Column::NoService, Column::Image, Column::Qemu]);
        columns.extend(args.firecracker.is_some().then_some(Column::Firecracker));
    }
    if args.firecracker.is_none() && columns.iter().any(|column| column.is_firecracker()) {
        return Err("Firecracker's columns need its binary; give --firecracker");
    }
    let mut cells = Vec::new();
    for &overcommit in &args.fleet.overcommit {
        let best = [Pages::best_at(overcommit)];
        let sizes =
            if args.fleet.peer_pages.is_empty() { &best } else { &args.fleet.peer_pages[..] };
        for &column in &columns {
            let cell = |&size| Cell { overcommit, column, pages: column.is_peer().then_some(size) };
            cells.extend(sizes.iter().map(cell));
        }
    }
    cells.sort_by(|one, other| other.cmp(one));
    cells.dedup();
    Ok(cells)
}

/// Runs the cells that the flags ask for, and the reference if it has not been run yet. The table
/// and the plot also have the cells that earlier commands with the same plan have run.
pub fn run(args: &Args, cgroups: Option<&Cgroups>) -> Result<Section, Box<dyn Error>> {
    let plan = plan(args);
    let cells = cells(args)?;
    let testbed = Testbed::new(cgroups, &args.out)?;
    // Runs are comparable only if they have the same plan, job and clock, so each combination has
    // its own folder.
    let mut hasher = DefaultHasher::new();
    (&plan, debian::JOB, testbed.clock()).hash(&mut hasher);
    let folder = args.out.join(format!("fleet-{:016x}", hasher.finish()));
    let mut results = Results::open(&folder, plan.jobs())?;
    if !args.fleet.resume {
        results.cells.retain(|cell, _| !cells.contains(cell));
    }
    for cell in results.cells.keys() {
        eprintln!("{cell} has been run by an earlier command, and is kept in {}", folder.display());
    }

    let firecracker = args.firecracker.as_ref().map(std::fs::canonicalize).transpose()?;
    let run_missing = |results: &mut Results, cells: &[Cell], rounds: u32| {
        let reference = results.reference().map(|reference| reference.jobs);
        let trial = |cell: Cell| Trial {
            title: cell.to_string(),
            plan: plan.clone(),
            setup: cell.setup(firecracker.as_deref()),
            has_clones: cell.column == Column::Clones,
            reference: reference.clone(),
        };
        let mut trials = Vec::new();
        for round in 0..rounds as usize {
            let is_missing = |cell: &&Cell| results.cells.get(cell).map_or(0, Vec::len) <= round;
            trials.extend(cells.iter().filter(is_missing).map(|&cell| (cell, trial(cell))));
        }
        run_trials(&testbed, trials, results)
    };
    if results.reference().is_none() {
        results.cells.remove(&Cell::REFERENCE);
        run_missing(&mut results, &[Cell::REFERENCE], 1)?;
    }
    let failure = "the reference has failed; the messages above say why";
    results.reference().ok_or(failure)?;
    run_missing(&mut results, &cells, args.rounds.unwrap_or(1))?;
    let reference = results.reference().ok_or(failure)?;

    let title = format!(
        "fleet: {} jobs in {} Debian guests of 1 GiB, with seed {}, by the {} clock",
        plan.jobs(),
        plan.guests,
        plan.seed,
        testbed.clock()
    );
    let table = results.tabulate(&title, &reference, &cells);
    plot::draw(&results, &table, &args.out.join("fleet.svg"))?;
    Ok(table)
}

/// Runs the trials in order, as many at once as the testbed allows, and saves each outcome as it
/// comes.
fn run_trials(
    testbed: &Testbed<'_>,
    trials: Vec<(Cell, Trial)>,
    results: &mut Results,
) -> std::io::Result<()> {
    let waiting = Mutex::new(trials.into_iter());
    let results = Mutex::new(results);
    let work = || {
        for (cell, trial) in std::iter::from_fn(|| waiting.lock().unwrap().next()) {
            let outcome = testbed.run(cell, trial);
            results.lock().unwrap().add(cell, outcome)?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..testbed.trials_at_once()).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().unwrap())
    })
}
