//! Guests of `ebb run --image`: how soon a job starts, and the two ways to trim one.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ebb_integration_tests::lab::{Lab, host};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::report::Goal::{AtLeast, AtMost};
use ebb_integration_tests::report::Section;
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, debian, number_after};

use crate::Args;

/// How long a guest gets to report what it has freed.
const SETTLE_TIME: Duration = Duration::from_secs(15);

/// Runs one of the suites below in a lab host.
pub fn in_lab(args: &Args, suite: &str) -> Section {
    let mut lab = Lab::default();
    debian::provide_archive(&mut lab);
    serde_json::from_str(&lab.run_self(&format!("{suite} --rounds {}", args.rounds))).unwrap()
}

fn run(flags: &str) -> Command {
    let mut command = ebb(&format!("run {flags} --image"));
    command.arg(debian::archive());
    command
}

fn exec(script: &str) -> Command {
    let mut command = ebb("exec guest -- sh -c");
    command.arg(script);
    command
}

pub fn start(args: &Args) -> Section {
    const ROW: &str = "from exec to the command's first output, ms";
    let mut section = Section::new("A job from a Debian image that is in the cache");
    output_of(&mut run("--detach --name guest"));
    let status = output_of(&mut exec("cat /proc/1/status; du -Lk /proc/1/exe"));
    let program = status.lines().last().map(|line| number_after::<f64>(line, "")).unwrap();
    let own =
        ["RssAnon:", "VmPTE:"].iter().map(|key| number_after::<f64>(&status, key)).sum::<f64>();
    sleep(SETTLE_TIME);
    output_of(&mut ebb("snapshot guest /saved"));
    for _ in section.rounds(args.rounds) {
        for (column, mut command) in [
            ("boot", run("")),
            ("snapshot", ebb("run --restore /saved")),
            ("ebb exec", ebb("exec guest")),
        ] {
            let started = Instant::now();
            let mut job = Running::start(command.args(["--", "/bin/busybox", "echo", "first"]));
            job.expect("first");
            section.add(ROW, column, started.elapsed().as_secs_f64() * 1000.0);
            assert_eq!(job.wait().status, Some(0));
        }
    }
    output_of(&mut ebb("stop guest"));
    section.target(
        "a boot, over a snapshot",
        section.median(ROW, "boot") / section.median(ROW, "snapshot"),
        AtLeast(10.0),
    );
    section.target("the init's program, data and page tables, KiB", program + own, AtMost(1024.0));
    section
}

pub fn trim(args: &Args) -> Section {
    const LATER: &str = "resident 15 s later, MiB";
    let mut section = Section::new(
        "Trimming a guest of 1 GiB that has run the CI job, and has then written 300 MiB",
    );
    host::cgroup("guests");
    let resident =
        || Cgroup::of("/sys/fs/cgroup/guests".as_ref(), "guest").stat("anon") as f64 / MIB as f64;
    let seconds = |command: &mut Command| {
        let started = Instant::now();
        output_of(command);
        started.elapsed().as_secs_f64()
    };
    for _ in section.rounds(args.rounds.div_ceil(2)) {
        for (column, flag) in [("init", ""), ("balloon", "--balloon")] {
            output_of(&mut run("--detach --name guest --cgroup guests"));
            sleep(SETTLE_TIME);
            section.add("resident when fresh, MiB", column, resident());
            section.add("the first job, s", column, seconds(&mut exec("/job")));
            output_of(&mut exec("dd if=/dev/zero of=/cached bs=1M count=300 conv=fsync"));
            sleep(SETTLE_TIME);
            section.add("resident before the trim, MiB", column, resident());

            let mut watcher = Running::start(&mut exec(
                "while [ ! -e /done ]; do grep MemAvailable /proc/meminfo; sleep 1; done",
            ));
            watcher.expect("MemAvailable");
            section.add("the trim, s", column, seconds(&mut ebb(&format!("trim guest {flag}"))));
            section.add("resident after the trim, MiB", column, resident());
            output_of(&mut exec("touch /done"));
            let least = watcher.succeed().lines().map(|line| number_after::<u64>(line, ":")).min();
            section.add(
                "the least MemAvailable meanwhile, MiB",
                column,
                least.unwrap() as f64 / 1024.0,
            );
            sleep(SETTLE_TIME);
            section.add(LATER, column, resident());
            section.add("the next job, s", column, seconds(&mut exec("/job")));
            output_of(&mut ebb("stop guest"));
        }
    }
    let ratio = section.median(LATER, "init") / section.median(LATER, "balloon");
    section.target("resident 15 s after the init's trim, over the balloon's", ratio, AtMost(1.0));
    section
}
