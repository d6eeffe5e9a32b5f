//! The runs of each cell, which are kept in a folder so that a cell can be run alone, and their
//! table.

use std::collections::BTreeMap;
use std::error::Error;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use ebb_integration_tests::report::Goal::AtMost;
use ebb_integration_tests::report::{Figures, Section};

use super::cell::{Cell, Column};
use super::trial::Outcome;

pub const MEAN: &str = "mean job";
const SLOWEST: &str = "slowest job";
pub const CPU: &str = "host CPU";

/// The runs of one plan.
pub struct Results {
    folder: PathBuf,
    /// The number of jobs in the plan.
    jobs: usize,
    pub cells: BTreeMap<Cell, Vec<Outcome>>,
}

/// The mean of each job's seconds over the reference's runs, and the same for the host's CPU time.
pub struct Reference {
    pub jobs: Vec<f64>,
    pub cpu_seconds: f64,
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let count = values.len() as f64;
    values.sum::<f64>() / count
}

fn read_cell(path: &Path, jobs: usize) -> Result<(Cell, Vec<Outcome>), Box<dyn Error>> {
    let (cell, runs): (Cell, Vec<Outcome>) = serde_json::from_slice(&fs::read(path)?)?;
    if runs.is_empty() || runs.iter().any(|run| run.jobs.len() > jobs) {
        return Err(format!("it does not hold runs of {jobs} jobs").into());
    }
    Ok((cell, runs))
}

impl Results {
    /// Reads what earlier commands have left in the folder.
    pub fn open(folder: &Path, jobs: usize) -> Result<Self, Box<dyn Error>> {
        fs::create_dir_all(folder)?;
        let mut cells = BTreeMap::new();
        for entry in fs::read_dir(folder)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "json") {
                let (cell, runs) = read_cell(&path, jobs).map_err(|error| {
                    format!("cannot read {path:?}: {error}; delete it to run its cell again")
                })?;
                cells.insert(cell, runs);
            }
        }
        Ok(Self { folder: folder.into(), jobs, cells })
    }

    /// Adds a run to a cell, and saves the cell.
    pub fn add(&mut self, cell: Cell, outcome: Outcome) -> io::Result<()> {
        let runs = self.cells.entry(cell).or_default();
        runs.push(outcome);
        let pages = cell.pages.map(|pages| format!("-{}", crate::name(pages))).unwrap_or_default();
        let name = format!("{}{pages}-{}.json", crate::name(cell.column), cell.overcommit);
        let file = tempfile::NamedTempFile::new_in(&self.folder)?;
        serde_json::to_writer(io::BufWriter::new(&file), &(cell, runs))?;
        Ok(file.persist(self.folder.join(name)).map(drop)?)
    }

    /// `None` until the reference has been run, and if any of its runs has failed.
    pub fn reference(&self) -> Option<Reference> {
        let runs = self.cells.get(&Cell::REFERENCE)?;
        let job = |index: usize| mean(runs.iter().map(|run| run.jobs[index].unwrap()));
        runs.iter().all(|run| self.is_complete(run)).then(|| Reference {
            jobs: (0..self.jobs).map(job).collect(),
            cpu_seconds: mean(runs.iter().map(|run| run.cpu_seconds)),
        })
    }

    /// The jobs that failed or never started.
    fn failed_jobs(&self, run: &Outcome) -> usize {
        self.jobs - run.jobs.iter().flatten().count()
    }

    /// Whether a run has done all its work, and has lost neither a guest nor the service. The times
    /// of any other run are not used, since doing less work would make it look fast.
    fn is_complete(&self, run: &Outcome) -> bool {
        let has_all_guests = run.oom_kills == Some(0) && !run.has_lost_service;
        has_all_guests && !run.is_stopped && self.failed_jobs(run) + failed_requests(run) == 0
    }

    /// The label of a cell's row in the table, which says if any runs were stopped or have failed.
    pub fn label(&self, cell: Cell) -> String {
        let runs = &self.cells[&cell];
        let stopped = runs.iter().filter(|run| run.is_stopped).count();
        let failed = runs.iter().filter(|run| !run.is_stopped && !self.is_complete(run)).count();
        let mut label = cell.to_string();
        for (count, what) in [(stopped, "stopped"), (failed, "failed")] {
            if count == runs.len() {
                label += &format!(", **{what}**");
            } else if count > 0 {
                label += &format!(", **{count} of {} {what}**", runs.len());
            }
        }
        label
    }

    fn figures(&self, run: &Outcome, reference: &Reference) -> Figures {
        let mut figures = Figures::default();
        if self.is_complete(run) {
            let jobs = || run.jobs.iter().flatten();
            figures.set(MEAN, jobs().sum::<f64>() / reference.jobs.iter().sum::<f64>());
            let ratios = jobs().zip(&reference.jobs).map(|(job, reference)| job / reference);
            figures.set(SLOWEST, ratios.fold(0.0, f64::max));
            figures.set(CPU, run.cpu_seconds / reference.cpu_seconds);
            figures.set("idle guest, MiB", run.idle_mib);
            figures.set("major faults per job", run.major_faults as f64 / self.jobs as f64);
            let mut requests: Vec<_> = run.requests.iter().flatten().collect();
            requests.sort_by(|one, other| one.total_cmp(other));
            for (name, percent) in [("median request, ms", 50), ("p95 request, ms", 95)] {
                let seconds = requests.get(requests.len() * percent / 100);
                if let Some(&&seconds) = seconds {
                    figures.set(name, seconds * 1e3);
                }
            }
        } else {
            // Infinity makes this run the slowest when the median of the cell's runs is taken.
            [MEAN, SLOWEST, CPU].iter().for_each(|name| figures.set(name, f64::INFINITY));
        }
        if !run.is_stopped {
            figures.set("failed jobs", self.failed_jobs(run) as f64);
        }
        if let Some(kills) = run.oom_kills {
            figures.set("failed requests", failed_requests(run) as f64);
            figures.set("OOM kills", kills as f64);
        }
        figures
    }

    /// Returns a table with a row for each cell. Only the cells in `checked` are checked against
    /// targets.
    pub fn tabulate(&self, title: &str, reference: &Reference, checked: &[Cell]) -> Section {
        let job_ms = mean(reference.jobs.iter().copied()) * 1e3;
        let cpu_ms = reference.cpu_seconds / self.jobs as f64 * 1e3;
        let mut section = Section::new(&format!(
            "{title}; in the reference a job takes {job_ms:.0} ms, and {cpu_ms:.0} ms of the host's CPU"
        ));
        for (&cell, runs) in &self.cells {
            for run in runs {
                section.add_row(&self.label(cell), &self.figures(run, reference));
            }
        }
        for &cell in checked.iter().filter(|cell| self.cells.contains_key(cell)) {
            self.check_targets(cell, &mut section);
        }
        section
    }

    /// Adds a cell's targets. A target that compares two cells is left out unless both have been
    /// run.
    fn check_targets(&self, cell: Cell, section: &mut Section) {
        let runs = &self.cells[&cell];
        let median = |cell: Cell, figure| section.median(&self.label(cell), figure);
        let mut targets = Vec::new();
        if matches!(cell.column, Column::Service | Column::Image | Column::ReclaimIdle) {
            let broken = runs.iter().filter(|run| !self.is_complete(run)).count();
            targets.push(("runs that were stopped or failed".to_owned(), broken as f64, 0.0));
        }
        let limits: &[_] = match (cell.column, cell.overcommit) {
            // The one job of `--short` shows that the scenario works, and is too little to judge
            // speed by.
            _ if runs.iter().all(|run| run.jobs.len() == 1) => &[],
            (Column::Service, 1 | 2) => &[(MEAN, 1.03), (CPU, 1.03)],
            (Column::Service, 8) => &[(MEAN, 1.4), (SLOWEST, 2.0), (CPU, 2.5)],
            (Column::Image, 16) => &[(MEAN, 1.15)],
            (Column::Image, 32) => &[(MEAN, 1.3), (CPU, 1.75)],
            _ => &[],
        };
        targets.extend(
            limits.iter().map(|&(figure, most)| (figure.into(), median(cell, figure), most)),
        );
        let worst =
            |read: fn(&Outcome) -> Option<f64>| runs.iter().filter_map(read).reduce(f64::max);
        let mut limit = |what: &str, worst: Option<f64>, most| {
            targets.extend(worst.map(|worst| (what.into(), worst, most)))
        };
        let server_in_swap = worst(|run| run.swapped_mib.map(|[server, _]| server));
        let all_in_swap = worst(|run| run.swapped_mib.map(|[_, all]| all));
        if cell.column == Column::Service && cell.overcommit <= 2 {
            limit("MiB in swap", all_in_swap, 0.0);
        } else if cell.column == Column::ReclaimIdle && cell.overcommit <= 2 {
            limit("MiB of the server in swap", server_in_swap, 0.0);
            limit("MiB of the largest idle guest", worst(|run| run.largest_runner_mib), 64.0);
        }
        let baselines = self.cells.keys().filter(|other| other.overcommit == cell.overcommit);
        for &baseline in baselines.filter(|other| cell.column.baselines().contains(&other.column)) {
            if median(baseline, MEAN).is_finite() {
                let ratio = median(cell, MEAN) / median(baseline, MEAN);
                targets.push((format!("mean job over that of {baseline}"), ratio, 1.0));
            }
        }
        for (what, measured, most) in targets {
            section.target(&format!("{cell}: {what}"), measured, AtMost(most));
        }
    }
}

fn failed_requests(run: &Outcome) -> usize {
    run.requests.iter().filter(|time| time.is_none()).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(jobs: &[Option<f64>], cpu_seconds: f64) -> Outcome {
        Outcome { jobs: jobs.into(), cpu_seconds, oom_kills: Some(0), ..Outcome::default() }
    }

    #[test]
    fn a_later_command_compares_each_job_with_the_same_job_of_the_kept_reference() {
        let folder = tempfile::tempdir().unwrap();
        let mut first = Results::open(folder.path(), 2).unwrap();
        assert!(first.reference().is_none());
        first.add(Cell::REFERENCE, run(&[Some(1.0), Some(3.0)], 5.0)).unwrap();

        let mut later = Results::open(folder.path(), 2).unwrap();
        let cell = Cell { overcommit: 8, column: Column::Service, pages: None };
        later.add(cell, run(&[Some(3.0), Some(3.0)], 20.0)).unwrap();
        let table = later.tabulate("fleet", &later.reference().unwrap(), &[cell]);
        let ratios = [MEAN, SLOWEST, CPU].map(|figure| table.median("8× ebb host", figure));
        assert_eq!(ratios, [1.5, 3.0, 4.0]);
        assert!(!table.is_met(), "8× has limits");

        later.cells.insert(cell, vec![run(&[Some(1.5), Some(3.5)], 10.0)]);
        assert!(later.tabulate("fleet", &later.reference().unwrap(), &[cell]).is_met());
        later
            .add(Cell { column: Column::Qemu, ..cell }, run(&[Some(1.0), Some(3.5)], 10.0))
            .unwrap();
        assert!(
            !later.tabulate("fleet", &later.reference().unwrap(), &[cell]).is_met(),
            "a peer is faster"
        );
    }

    #[test]
    fn runs_that_were_stopped_or_lost_anything_are_marked_count_as_slowest_and_miss_the_target() {
        let good = || run(&[Some(9.0), Some(9.0)], 2.0);
        let folder = tempfile::tempdir().unwrap();
        let mut results = Results::open(folder.path(), 2).unwrap();
        results.add(Cell::REFERENCE, run(&[Some(1.0), Some(1.0)], 2.0)).unwrap();
        let cell = Cell { overcommit: 8, column: Column::Service, pages: None };
        for (bad, mark) in [
            (Outcome { is_stopped: true, ..run(&[None], 2.0) }, "stopped"),
            (run(&[Some(1.0), None], 2.0), "failed"),
            (Outcome { oom_kills: Some(1), ..good() }, "failed"),
            (Outcome { requests: vec![None], ..good() }, "failed"),
            (Outcome { has_lost_service: true, ..good() }, "failed"),
            (Outcome::default(), "failed"),
        ] {
            results.cells.insert(cell, vec![bad.clone(), good(), bad]);
            let table = results.tabulate("fleet", &results.reference().unwrap(), &[cell]);
            let row = format!("8× ebb host, **2 of 3 {mark}**");
            assert!(table.median(&row, MEAN).is_infinite() && !table.is_met(), "{table}");
        }

        results.add(Cell::REFERENCE, run(&[Some(1.0), None], 2.0)).unwrap();
        assert!(results.reference().is_none());
    }
}
