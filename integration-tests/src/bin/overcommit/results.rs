//! Turns the runs of a case into a table, and checks them against the scenario's targets.

use ebb_integration_tests::report::Goal::{AtLeast, AtMost};
use ebb_integration_tests::report::{Figure, Section};

use crate::harness::Case;
use crate::measurement::{Mode, Run};
use crate::scenarios::Scenario;

const SWAPPED_IN: &str = "swapped in, MiB";
const SWAPPED_OUT: &str = "swapped out, MiB";

/// The difference between the largest sample and the smallest.
fn spread(figure: &Figure) -> f64 {
    figure.samples[figure.samples.len() - 1] - figure.samples[0]
}

/// Returns the case's table with its targets. A target that compares two modes is left out unless
/// both have run.
pub fn tabulate(scenario: Scenario, case: &Case, runs: &[&Run]) -> Section {
    let mut section = Section::new(&case.title);
    runs.iter().for_each(|run| section.add_all(run.mode.title(), &run.figures));
    let cell = |row, mode: Mode| section.figure(row, mode.title());
    let all = |row| {
        let cells = section.columns().into_iter().filter_map(|column| section.figure(row, column));
        cells.flat_map(|figure| figure.samples.clone()).collect::<Vec<_>>()
    };
    // A missing row must not count as a total of 0, so it gives NaN, which fails every goal.
    let total = |row| all(row).into_iter().reduce(|one, other| one + other).unwrap_or(f64::NAN);
    let mut targets =
        vec![("guests lost or wrong, in any run".to_owned(), total("failed runs"), AtMost(0.0))];
    if scenario != Scenario::Runners {
        targets.push(("OOM kills".into(), total("OOM kills"), AtMost(0.0)));
    }
    // Swap-ins are compared beyond their spread, which means little with fewer than five runs.
    let swap_ins = cell(SWAPPED_IN, Mode::Reporting).zip(cell(SWAPPED_IN, Mode::Service));
    let swap_ins = swap_ins.filter(|(_, with)| with.samples.len() >= 5);
    if matches!(scenario, Scenario::Stampede | Scenario::Workingset | Scenario::Zipf) {
        let least = all(SWAPPED_OUT).into_iter().fold(f64::MAX, f64::min);
        let goal = if scenario == Scenario::Stampede { case.limit_mib } else { 1 };
        targets.push(("MiB swapped out, at the least".into(), least, AtLeast(goal as f64)));
    }
    match (scenario, swap_ins) {
        (Scenario::Bursts, _) => {
            for mode in [Mode::Reporting, Mode::Service] {
                if let Some((without, with)) =
                    cell(SWAPPED_OUT, Mode::NoReporting).zip(cell(SWAPPED_OUT, mode))
                {
                    let saved = 100.0 - with.median / without.median * 100.0;
                    targets.push((
                        format!("% less swapped out with {}", mode.title()),
                        saved,
                        AtLeast(90.0),
                    ));
                }
            }
        }
        (Scenario::Runners, _) => {
            let peak = all("peak resident, MiB").into_iter().fold(0.0, f64::max);
            targets.push(("peak resident, MiB".into(), peak, AtMost(case.limit_mib as f64)));
        }
        (Scenario::Workingset, Some((alone, with))) => {
            let gain = alone.median - with.median;
            let spread = spread(alone).max(spread(with));
            targets.push((
                "MiB less swapped in with ebb host, beyond the spread".into(),
                gain - spread,
                AtLeast(0.0),
            ));
            targets.push((
                "% less swapped in with ebb host".into(),
                gain / alone.median * 100.0,
                AtLeast(21.0),
            ));
        }
        (Scenario::Zipf, Some((alone, with))) => {
            let loss = with.median - alone.median - spread(alone).max(spread(with));
            targets.push((
                "MiB more swapped in with ebb host, beyond the spread".into(),
                loss,
                AtMost(0.0),
            ));
        }
        _ => {}
    }
    targets.into_iter().for_each(|(what, measured, goal)| section.target(&what, measured, goal));
    section
}
