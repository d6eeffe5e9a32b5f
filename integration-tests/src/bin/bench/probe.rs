//! Drives the built-in guest's `probe` workload, under any VMM.

use std::process::Command;
use std::time::{Duration, Instant};

use ebb_integration_tests::number_after;
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::ebb;

use crate::host::{millis, warm};

/// How long to wait for discarded memory to leave a VMM. This is several times as long as the
/// slowest peer takes.
const GIVE_UP_TIME: Duration = Duration::from_secs(30);

/// How the guest gives memory back: by reporting it, or by inflating the balloon with pages in
/// order or scattered.
#[derive(Clone, Copy)]
pub enum Discard {
    Report,
    InOrder,
    Scattered,
}

/// A guest that runs the `probe` workload. Every time that a method returns is in milliseconds.
pub struct Probe {
    pub vmm: Running,
    bytes: u64,
    is_ebb: bool,
}

impl Probe {
    pub fn workload(bytes: u64) -> String {
        format!("probe,size={bytes}B")
    }

    /// Starts `vmm`, which must run [`Self::workload`], and waits until the guest is ready.
    pub fn start(vmm: &mut Command, bytes: u64) -> Self {
        let mut vmm = Running::start(vmm);
        vmm.expect("probe: ready");
        Self { vmm, bytes, is_ebb: false }
    }

    /// Starts a probe of `bytes` under ebb, in a guest that has 1 GiB more than that.
    pub fn under_ebb(flags: &str, bytes: u64) -> Self {
        let flags = format!(
            "run {flags} --memory {}M --workload {}",
            (bytes >> 20) + 1024,
            Self::workload(bytes)
        );
        Self { is_ebb: true, ..Self::start(&mut ebb(&flags), bytes) }
    }

    /// Has the guest prepare a command, then starts the command, and returns the time of that
    /// start.
    fn begin(&mut self, command: &str) -> Instant {
        self.vmm.send(command);
        self.vmm.expect("probe: armed");
        let started = Instant::now();
        self.vmm.send(".");
        started
    }

    /// Waits for the command to finish, and returns the time that the guest has measured for it.
    fn guests_time(&mut self) -> f64 {
        number_after::<f64>(&self.vmm.expect("probe: took"), "took") / 1e3
    }

    fn run(&mut self, command: &str) -> f64 {
        self.begin(command);
        self.guests_time()
    }

    /// Writes to every page.
    pub fn write(&mut self) -> f64 {
        warm(self.bytes);
        self.run("w")
    }

    /// Writes to one page in each 2 MiB.
    pub fn write_sparsely(&mut self) {
        self.run("p");
    }

    /// Takes over a guest that is already running the workload, such as a clone of a probe.
    pub fn resume(vmm: Running, bytes: u64) -> Self {
        Self { vmm, bytes, is_ebb: false }
    }

    /// Makes later commands leave the first `bytes` alone, which must be a multiple of 64 MiB.
    pub fn keep(&mut self, bytes: u64) {
        (0..bytes >> 26).for_each(|_| _ = self.run("k"));
        self.bytes -= bytes;
    }

    pub fn deflate(&mut self) {
        self.run("d");
    }

    /// Makes the guest give its memory back. Returns the time until the guest's last request has
    /// completed and the memory has left the process. A margin of 0.5% allows for the VMM's own
    /// allocations.
    pub fn discard(&mut self, kind: Discard) -> f64 {
        let left = self.vmm.resident().saturating_sub(self.bytes - self.bytes / 200);
        let started = self.begin(match kind {
            Discard::Report => "r",
            Discard::InOrder => "i",
            Discard::Scattered => "s",
        });
        while self.vmm.resident() > left {
            if started.elapsed() > GIVE_UP_TIME {
                assert!(
                    !self.is_ebb,
                    "{} bytes are resident:\n{}",
                    self.vmm.resident(),
                    self.vmm.log()
                );
                eprintln!(
                    "khugepaged has refilled some of a peer's memory, so only the guest's time counts"
                );
                return self.guests_time();
            }
            std::thread::sleep(Duration::from_micros(250));
        }
        millis(started.elapsed()).max(self.guests_time())
    }
}
