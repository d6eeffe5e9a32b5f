//! Benchmark samples, their tables, and the targets that they are checked against.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What one run has measured, by name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figures(Vec<(String, f64)>);

impl Figures {
    /// Adds a named value.
    pub fn set(&mut self, name: &str, value: f64) {
        self.0.push((name.into(), value));
    }

    /// Adds an amount of memory, in MiB.
    pub fn set_mib(&mut self, name: &str, bytes: u64) {
        self.set(name, bytes as f64 / crate::MIB as f64);
    }
}

impl std::ops::Index<&str> for Figures {
    type Output = f64;

    fn index(&self, name: &str) -> &f64 {
        let found = self.0.iter().find(|figure| figure.0 == name);
        &found.unwrap_or_else(|| panic!("{name} is not among {self:?}")).1
    }
}

/// The samples of one cell.
#[derive(Serialize, Deserialize)]
pub struct Figure {
    /// The row's label.
    pub row: String,
    /// The column's label.
    pub column: String,
    /// The median of the samples.
    pub median: f64,
    /// The samples, in ascending order.
    pub samples: Vec<f64>,
}

/// A bound on a figure.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    /// The figure must be at least this.
    AtLeast(f64),
    /// The figure must be at most this.
    AtMost(f64),
}

#[derive(Serialize, Deserialize)]
struct Target {
    what: String,
    measured: f64,
    goal: Goal,
    met: bool,
}

/// One table, and its targets.
#[derive(Serialize, Deserialize)]
pub struct Section {
    /// The table's heading.
    pub title: String,
    figures: Vec<Figure>,
    targets: Vec<Target>,
}

impl Section {
    /// Creates an empty section.
    pub fn new(title: &str) -> Self {
        Self { title: title.into(), figures: Vec::new(), targets: Vec::new() }
    }

    /// Iterates over `count` rounds, printing progress to standard error.
    pub fn rounds(&self, count: u32) -> impl Iterator<Item = u32> + use<> {
        let title = self.title.clone();
        (0..count).inspect(move |round| eprintln!("{title}: round {} of {count}", round + 1))
    }

    /// Adds a sample to a cell.
    pub fn add(&mut self, row: &str, column: &str, sample: f64) {
        if self.figure(row, column).is_none() {
            self.figures.push(Figure {
                row: row.into(),
                column: column.into(),
                median: 0.0,
                samples: Vec::new(),
            });
        }
        for figure in
            self.figures.iter_mut().filter(|figure| figure.row == row && figure.column == column)
        {
            let samples = &mut figure.samples;
            samples.insert(samples.partition_point(|&other| other < sample), sample);
            figure.median = samples[(samples.len() - 1) / 2].midpoint(samples[samples.len() / 2]);
        }
    }

    /// Adds a sample to each of some rows.
    pub fn add_all(&mut self, column: &str, figures: &Figures) {
        figures.0.iter().for_each(|(row, sample)| self.add(row, column, *sample));
    }

    /// Adds a sample to each of some columns.
    pub fn add_row(&mut self, row: &str, figures: &Figures) {
        figures.0.iter().for_each(|(column, sample)| self.add(row, column, *sample));
    }

    /// A cell, if it has a sample.
    pub fn figure(&self, row: &str, column: &str) -> Option<&Figure> {
        self.figures.iter().find(|figure| figure.row == row && figure.column == column)
    }

    /// The median of a cell that must have one.
    pub fn median(&self, row: &str, column: &str) -> f64 {
        self.figure(row, column)
            .unwrap_or_else(|| panic!("{row}, {column} was not measured"))
            .median
    }

    /// The row labels, in order of first use.
    pub fn rows(&self) -> Vec<&str> {
        self.distinct(|figure| &figure.row)
    }

    /// The column labels, in order of first use.
    pub fn columns(&self) -> Vec<&str> {
        self.distinct(|figure| &figure.column)
    }

    fn distinct(&self, name: fn(&Figure) -> &str) -> Vec<&str> {
        let mut seen = std::collections::HashSet::new();
        self.figures.iter().map(name).filter(|name| seen.insert(*name)).collect()
    }

    /// Whether every target is met.
    pub fn is_met(&self) -> bool {
        self.targets.iter().all(|target| target.met)
    }

    /// Checks a measured value against a goal, and records the result.
    pub fn target(&mut self, what: &str, measured: f64, goal: Goal) {
        let met = match goal {
            Goal::AtLeast(least) => measured >= least,
            Goal::AtMost(most) => measured <= most,
        };
        self.targets.push(Target { what: what.into(), measured, goal, met });
    }
}

/// Formats a value to three significant digits, or as a whole number if it has more digits than
/// that.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value.abs() < bound).count();
    match value {
        0.0 => "0".into(),
        f64::INFINITY => "∞".into(),
        _ => format!("{value:.decimals$}"),
    }
}

/// Formats the section as Markdown. A cell shows the median, the minimum and the maximum.
impl fmt::Display for Section {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let columns = self.columns();
        writeln!(
            f,
            "### {}\n\n| | {} |\n|---{}|",
            self.title,
            columns.join(" | "),
            "|--:".repeat(columns.len())
        )?;
        for row in self.rows() {
            let cells = columns.iter().map(|column| match self.figure(row, column) {
                Some(Figure { median, samples, .. }) => {
                    match [samples[0], samples[samples.len() - 1]].map(rounded) {
                        [least, most] if least == most => least,
                        [least, most] => format!("{} ({least}–{most})", rounded(*median)),
                    }
                }
                None => String::new(),
            });
            writeln!(f, "| {row} | {} |", cells.collect::<Vec<_>>().join(" | "))?;
        }
        if !self.targets.is_empty() {
            writeln!(f, "\n| Target | Goal | Measured | |\n|---|--:|--:|---|")?;
        }
        self.targets.iter().try_for_each(|target| {
            let goal = match target.goal {
                Goal::AtLeast(least) => format!("≥ {least}"),
                Goal::AtMost(most) => format!("≤ {most}"),
            };
            let status = if target.met { "met" } else { "**missed**" };
            writeln!(f, "| {} | {goal} | {} | {status} |", target.what, rounded(target.measured))
        })
    }
}
