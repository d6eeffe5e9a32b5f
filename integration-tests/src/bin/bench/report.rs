//! Samples, the tables that they make, and the targets that they are held to.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Figure {
    pub row: String,
    pub column: String,
    pub median: f64,
    /// From least to greatest.
    pub samples: Vec<f64>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Goal {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Serialize, Deserialize)]
struct Target {
    what: String,
    measured: f64,
    goal: Goal,
    met: bool,
}

#[derive(Serialize, Deserialize)]
pub struct Section {
    pub title: String,
    figures: Vec<Figure>,
    targets: Vec<Target>,
}

impl Section {
    pub fn new(title: &str) -> Self {
        Self { title: title.into(), figures: Vec::new(), targets: Vec::new() }
    }

    /// Counts the rounds off on standard error.
    pub fn rounds(&self, count: u32) -> impl Iterator<Item = u32> + use<> {
        let title = self.title.clone();
        (0..count).inspect(move |round| eprintln!("{title}: round {} of {count}", round + 1))
    }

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

    pub fn figure(&self, row: &str, column: &str) -> Option<&Figure> {
        self.figures.iter().find(|figure| figure.row == row && figure.column == column)
    }

    pub fn median(&self, row: &str, column: &str) -> f64 {
        self.figure(row, column)
            .unwrap_or_else(|| panic!("{row}, {column} was not measured"))
            .median
    }

    pub fn rows(&self) -> Vec<&str> {
        self.distinct(|figure| &figure.row)
    }

    pub fn columns(&self) -> Vec<&str> {
        self.distinct(|figure| &figure.column)
    }

    fn distinct(&self, name: fn(&Figure) -> &str) -> Vec<&str> {
        let mut seen = std::collections::HashSet::new();
        self.figures.iter().map(name).filter(|name| seen.insert(*name)).collect()
    }

    pub fn target(&mut self, what: &str, measured: f64, goal: Goal) {
        let met = match goal {
            Goal::AtLeast(least) => measured >= least,
            Goal::AtMost(most) => measured <= most,
        };
        self.targets.push(Target { what: what.into(), measured, goal, met });
    }
}

/// To three significant digits, or to a whole number if that is more.
pub fn rounded(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|&&bound| value.abs() < bound).count();
    if value == 0.0 { "0".into() } else { format!("{value:.decimals$}") }
}

/// As Markdown. A cell is a median, with the least and the greatest sample.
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
            let verdict = if target.met { "met" } else { "**missed**" };
            writeln!(f, "| {} | {goal} | {} | {verdict} |", target.what, rounded(target.measured))
        })
    }
}
