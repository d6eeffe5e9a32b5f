//! The two ways to trim a guest of `ebb run --image`.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ebb_integration_tests::environment::is_in_lab;
use ebb_integration_tests::lab::{Lab, host};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::report::Goal::AtMost;
use ebb_integration_tests::report::Section;
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, debian, number_after};

use crate::Args;

/// How long a guest gets to report what it has freed.
const SETTLE_TIME: Duration = Duration::from_secs(15);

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

pub fn trim(args: &Args) -> Section {
    const LATER: &str = "resident 15 s later, MiB";
    if !is_in_lab() {
        let mut lab = Lab::default();
        debian::provide_archive(&mut lab);
        let output = lab.run_self(&format!("init-trim --rounds {}", args.rounds));
        return serde_json::from_str(&output).unwrap();
    }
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
            output_of(&mut run("--cold --detach --name guest --cgroup guests"));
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
