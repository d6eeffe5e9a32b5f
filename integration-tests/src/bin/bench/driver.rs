//! Benchmarks of the guest driver in the built-in guest: pacing, compaction and the cost of
//! reporting.

use std::time::{Duration, Instant};

use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::run;
use ebb_integration_tests::report::Goal::{AtLeast, AtMost};
use ebb_integration_tests::report::Section;
use ebb_integration_tests::{GIB, MIB, number_after};
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::Args;
use crate::host::{wait_for_resident, warm};

/// The seconds until 95% of `bytes` has left a guest that had `full` resident and has just freed
/// them.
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

/// Pins a guest's vCPU to the first CPU that this process may use, which is the same for every
/// guest. The balloon's thread stays free to use another.
fn pin_vcpu(guest: &Running) {
    let allowed = sched_getaffinity(None).unwrap();
    let mut first = CpuSet::new();
    first.set((0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap());
    let mut tasks =
        procfs::process::Process::new(guest.pid()).unwrap().tasks().unwrap().map(Result::unwrap);
    let vcpu = tasks.find(|task| task.stat().unwrap().comm == "vcpu0").unwrap();
    sched_setaffinity(Pid::from_raw(vcpu.tid), &first).unwrap();
}

/// What one guest has measured in a round of [`churn`].
struct ChurnResult {
    mode: &'static str,
    pages_per_second: f64,
    reported_pages: f64,
    /// This is `None` in the modes in which the memory stays resident.
    seconds_to_return: Option<f64>,
}

/// Measures what reporting costs a guest that keeps allocating and freeing.
///
/// A machine's speed drifts by more than the effect being measured. So the four guests of a round
/// run at the same time, sharing one CPU, and are compared over the same interval.
pub fn churn(args: &Args) -> Section {
    const SIZE: u64 = 256 * MIB;
    const SECONDS: usize = 12;
    const SHARE: &str = "% of off";
    const RETURN: &str = "returns in, s";
    let mut section = Section::new("churn,size=256M in four 1 GiB guests that share a CPU");
    let mut modes = [
        ("off", "--no-reporting"),
        ("dontneed", "--advice dontneed"),
        ("free", "--advice free"),
        ("auto", ""),
    ];
    let order = modes.map(|(mode, _)| mode);

    for _ in section.rounds(args.rounds) {
        for (shuffle, suffix) in [("off", ""), ("on", ", shuffled")] {
            warm(4 * GIB);
            let workload =
                format!("churn,size={SIZE}B,time={SECONDS}s,linger=1h,shuffle={shuffle}");
            let guests = modes.map(|(mode, flags)| {
                let mut guest = run(&format!("--memory 1G {flags} --workload {workload}"));
                guest.expect("guest: started");
                pin_vcpu(&guest);
                (mode, guest)
            });
            let mut results = std::thread::scope(|scope| {
                let watchers = guests.map(|(mode, mut guest)| {
                    scope.spawn(move || {
                        // Skip the first seconds, which fault in new memory, and the last, when not
                        // all guests are running.
                        let laps = (0..SECONDS - 3)
                            .map(|_| number_after::<f64>(&guest.expect("pages/s"), "churn:"));
                        let laps = laps.collect::<Vec<_>>().split_off(2);
                        let full = guest.resident();
                        let reported =
                            number_after::<f64>(&guest.expect("stopped"), "having reported");
                        // Under `free` the memory is reclaimable, but stays resident.
                        let returns = ["dontneed", "auto"]
                            .contains(&mode)
                            .then(|| seconds_to_return(&guest, full, SIZE));
                        ChurnResult {
                            mode,
                            pages_per_second: laps.iter().sum::<f64>() / laps.len() as f64,
                            reported_pages: reported,
                            seconds_to_return: returns,
                        }
                    })
                });
                watchers.map(|watcher| watcher.join().unwrap())
            });
            results.sort_by_key(|result| order.iter().position(|&mode| mode == result.mode));
            let rate_when_off = results[0].pages_per_second;
            for result in results {
                let row = &format!("{}{suffix}", result.mode);
                section.add(row, "million pages/s", result.pages_per_second / 1e6);
                section.add(row, SHARE, result.pages_per_second / rate_when_off * 100.0);
                section.add(row, "MiB reported", result.reported_pages / 256.0);
                if let Some(seconds) = result.seconds_to_return {
                    section.add(row, RETURN, seconds);
                }
            }
        }
        modes.rotate_left(1);
    }
    section.target("throughput under auto, % of off", section.median("auto", SHARE), AtLeast(98.0));
    section.target("seconds to return under auto", section.median("auto", RETURN), AtMost(5.0));
    section
}
