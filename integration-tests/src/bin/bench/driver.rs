//! The guest's side, in the built-in guest: pacing, compaction and the cost of reporting.

use std::time::{Duration, Instant};

use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::run;
use ebb_integration_tests::{GIB, MIB, number_after};

use crate::Args;
use crate::host::{wait_for_resident, warm};
use crate::report::Goal::{AtLeast, AtMost};
use crate::report::Section;

/// The seconds until 95% of `bytes` has left a guest that had `full` resident and has just freed them.
fn seconds_to_return(guest: &Running, full: u64, bytes: u64) -> f64 {
    let freed = Instant::now();
    wait_for_resident(guest, full - bytes / 100 * 95, Duration::from_millis(1));
    freed.elapsed().as_secs_f64()
}

pub fn pacing(args: &Args) -> Section {
    const ROW: &str = "seconds until 95% has left";
    let mut section = Section::new("A first free of 1 GiB in a 2 GiB guest, by pacing");
    for _ in section.rounds(args.rounds) {
        for pacing in ["adaptive", "linux"] {
            let mut guest = run(&format!(
                "--memory 2G --workload burst,size=1G,hold=1s,idle=1h,pacing={pacing}"
            ));
            guest.expect("filled");
            let full = guest.resident();
            guest.expect("freed");
            section.add(ROW, pacing, seconds_to_return(&guest, full, GIB));
        }
    }
    section.target("adaptive, s", section.median(ROW, "adaptive"), AtMost(0.5));
    section
}

pub fn compaction(args: &Args) -> Section {
    const ROW: &str = "freed memory returned, %";
    let mut section = Section::new("fragment,size=1G,keep=10%, by compaction");
    for _ in section.rounds(args.rounds.div_ceil(2)) {
        for compact in ["on", "off"] {
            let workload = format!("fragment,size=1G,keep=10%,hold=1s,idle=3s,compact={compact}");
            let mut guest = run(&format!("--memory 2G --workload {workload}"));
            guest.expect("filled");
            let full = guest.resident();
            let freed = number_after::<f64>(&guest.expect("freed"), "freed") * 4096.0;
            std::thread::sleep(Duration::from_secs(2));
            section.add(ROW, compact, full.saturating_sub(guest.resident()) as f64 / freed * 100.0);
            guest.expect("every kept page intact");
        }
    }
    section.target("returned with compaction, %", section.median(ROW, "on"), AtLeast(85.0));
    section
}

pub fn churn(args: &Args) -> Section {
    const SIZE: u64 = 512 * MIB;
    const SHARE: &str = "% of off";
    const RETURN: &str = "returns in, s";
    let mut section = Section::new("churn,size=512M for 5 s in a 2 GiB guest");
    let modes = [
        ("off", "--no-reporting"),
        ("dontneed", "--advice dontneed"),
        ("free", "--advice free"),
        ("auto", ""),
    ];

    for _ in section.rounds(args.rounds) {
        for (shuffle, suffix) in [("off", ""), ("on", ", shuffled")] {
            let mut baseline = 0.0;
            for (mode, flags) in modes {
                let row = &format!("{mode}{suffix}");
                warm(2 * GIB);
                let workload = format!("churn,size={SIZE}B,time=5s,linger=1h,shuffle={shuffle}");
                let mut guest = run(&format!("--memory 2G {flags} --workload {workload}"));
                let line = guest.expect("churn: stopped");
                let rate: f64 = number_after(&line, "stopped at");
                if mode == "off" {
                    baseline = rate;
                }
                section.add(row, "million pages/s", rate / 1e6);
                section.add(row, SHARE, rate / baseline * 100.0);
                section.add(
                    row,
                    "MiB reported",
                    number_after::<f64>(&line, "having reported") / 256.0,
                );
                // Under `free` it is the host's to take, but stays resident.
                if ["dontneed", "auto"].contains(&mode) {
                    section.add(row, RETURN, seconds_to_return(&guest, guest.resident(), SIZE));
                }
            }
        }
    }
    section.target("throughput under auto, % of off", section.median("auto", SHARE), AtLeast(98.0));
    section.target("seconds to return under auto", section.median("auto", RETURN), AtMost(5.0));
    section
}
