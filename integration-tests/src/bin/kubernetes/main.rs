//! Pods under a real containerd and kubelet, in lab hosts. These take too long for every change.

mod cost;
mod critest;
mod fleet;
mod node;
mod pods;

use std::process::ExitCode;

use clap::{Parser, ValueEnum};
use ebb_integration_tests::report::Section;

/// Runs pods under ebb on a Kubernetes node in a lab host, and prints the results as Markdown. A
/// target that is missed gives status 1.
#[derive(Parser)]
struct Args {
    /// The suites to run [default: all]
    suites: Vec<Suite>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// The installation, and what pods can do under a kubelet
    Pods,
    /// cri-tools' critest, under runc and under ebb
    Critest,
    /// The memory and the start time of an idle pod, beside runc's
    Cost,
    /// 24 pods of 1 GiB that take turns at a job, on a node of 2 GiB
    Fleet,
    /// Pods that hold more memory than the node has, with the service and without
    Eviction,
}

impl Suite {
    fn run(self) -> Section {
        match self {
            Self::Pods => pods::run(),
            Self::Critest => critest::run(),
            Self::Cost => cost::run(),
            Self::Fleet => fleet::take_turns(),
            Self::Eviction => fleet::hold_memory(),
        }
    }
}

/// Runs `work` for two cases at once, each of which takes a lab host.
fn both<C: Copy + Send, T: Send>(cases: [C; 2], work: impl Fn(C) -> T + Sync) -> [(C, T); 2] {
    let work = &work;
    std::thread::scope(|scope| {
        cases
            .map(|case| scope.spawn(move || (case, work(case))))
            .map(|thread| thread.join().unwrap())
    })
}

fn main() -> ExitCode {
    let Args { suites } = Args::parse();
    let suites = if suites.is_empty() { Suite::value_variants() } else { &suites };
    let missed = suites.iter().map(|suite| suite.run()).filter(|section| {
        println!("{section}");
        !section.is_met()
    });
    if missed.count() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
