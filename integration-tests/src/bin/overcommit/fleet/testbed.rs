//! Where a trial runs: in a lab host of its own, or on this machine.

use std::error::Error;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::process::{Command, Stdio};

use ebb_integration_tests::debian::GUEST_MIB;
use ebb_integration_tests::lab::{Clock, Lab, host, program};
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{linux, product};

use super::cell::Cell;
use super::trial::{Outcome, Trial};
use crate::cgroups::Cgroups;
use crate::relaunch;

/// The RAM that a lab host has beyond its guests' memory when it is not overcommitted.
const SPARE_MIB: u64 = 1024;

pub enum Testbed<'a> {
    /// Each trial runs in a lab host that has just the RAM that its cell allows.
    Lab,
    /// Trials run on this machine. A cgroup limits the guests, and their disks are in `folder`.
    Local { cgroups: &'a Cgroups, folder: &'a Path },
}

impl<'a> Testbed<'a> {
    pub fn new(cgroups: Option<&'a Cgroups>, folder: &'a Path) -> Result<Self, &'static str> {
        match cgroups {
            None => Ok(Self::Lab),
            Some(cgroups) if linux::can_boot_here() => Ok(Self::Local { cgroups, folder }),
            Some(_) => Err("Linux guests need /dev/kvm and VMX or SVM; leave --cgroup out"),
        }
    }

    pub fn clock(&self) -> &'static str {
        match self {
            Self::Lab => "counted",
            Self::Local { .. } => "real",
        }
    }

    /// How many trials may run in parallel. Lab hosts do not affect each other's counted clocks,
    /// but each can take several GiB of this machine's memory.
    pub fn trials_at_once(&self) -> usize {
        match self {
            Self::Lab => 2,
            Self::Local { .. } => 1,
        }
    }

    /// Runs a trial. If its process or its host dies or hangs, the outcome has no jobs, and so
    /// counts as failed. If a lab host cannot be started at all, this panics, since that says
    /// nothing about the cell.
    pub fn run(&self, cell: Cell, trial: Trial) -> Outcome {
        let limit_mib = cell.limit_mib(trial.plan.guests);
        let json = match self {
            Self::Lab => run_in_lab(trial, limit_mib),
            Self::Local { cgroups, folder } => run_here(&trial, &cgroups.make(limit_mib), folder),
        };
        serde_json::from_str(&json).unwrap_or_default()
    }
}

fn run_in_lab(mut trial: Trial, limit_mib: Option<u64>) -> String {
    let guests_mib = trial.plan.guests as u64 * GUEST_MIB;
    let memory_mib = limit_mib.unwrap_or(guests_mib + SPARE_MIB);
    let mut lab = Lab { memory_mib, clock: Clock::BENCHMARK, ..Lab::default() };
    trial.setup = trial.setup.provide(&mut lab);
    lab.root.add_programs(&["ip"]);
    lab.root.add("/trial.json", serde_json::to_vec(&trial).unwrap());
    let zram = host::ADD_SWAP.replace("2G", &format!("{}M", guests_mib / 2));
    let setup = format!("{zram}; {}; load tun", host::ADD_CGROUP);
    let arguments = "--trial /trial.json --cgroup /sys/fs/cgroup/guests --out /";
    let mut shell = relaunch::start_lab(lab, &setup);
    // A host that dies or hangs causes a panic, which prints what has happened.
    catch_unwind(AssertUnwindSafe(|| relaunch::run_in(&mut shell, arguments))).unwrap_or_default()
}

/// Runs a trial in a child process, which gets a network namespace for the server's tap. An
/// ordinary user needs a user namespace to make one.
fn run_here(trial: &Trial, cgroup: &Cgroup, folder: &Path) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    serde_json::to_writer(&file, trial).unwrap();
    let mut command = Command::new(program("unshare"));
    if !rustix::process::geteuid().is_root() {
        command.args(["--map-current-user", "--keep-caps"]);
    }
    command.arg("--net").arg(std::env::current_exe().unwrap()).arg("--trial").arg(file.path());
    command.arg("--cgroup").arg(&cgroup.0).arg("--out").arg(folder);
    // `--image` keeps its scratch disks in the image cache, so the cache must not be in `/tmp`,
    // which may be in RAM.
    let cache = tempfile::tempdir_in(folder.canonicalize().unwrap()).unwrap();
    command.env("EBB_TEST_CACHE_DIR", cache.path());
    let output =
        command.env("EBB_TEST_BINARY", product::binary()).stderr(Stdio::inherit()).output();
    Cgroups::remove(cgroup);
    String::from_utf8(output.unwrap().stdout).unwrap()
}

/// The entry point of a trial's own process. Runs the trial that `file` describes, and prints the
/// outcome as JSON.
pub fn run_trial(file: &Path, cgroup: &Path, folder: &Path) -> Result<(), Box<dyn Error>> {
    let trial: Trial = serde_json::from_slice(&std::fs::read(file)?)?;
    println!("{}", serde_json::to_string(&trial.run(Cgroup(cgroup.into()), folder))?);
    Ok(())
}
