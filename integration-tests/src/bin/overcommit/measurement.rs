//! What one run of a scenario has measured, as it is written to `results.json`.

use clap::ValueEnum;
use ebb_integration_tests::report::Figures;
use serde::{Deserialize, Serialize};

/// The configurations that the scenarios compare.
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

/// The memory of all guests together, at `seconds` after the start of a run.
#[derive(Serialize, Deserialize)]
pub struct Sample {
    pub seconds: f64,
    pub resident_mib: f64,
    pub swapped_mib: f64,
}

/// The results of one run of one case in one mode.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub case: String,
    pub mode: Mode,
    pub figures: Figures,
    pub timeline: Vec<Sample>,
}
