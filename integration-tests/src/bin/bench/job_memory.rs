//! What a guest of `ebb run --image` holds, by its cgroup's figures, with no service running.

use std::thread::sleep;
use std::time::{Duration, Instant};

use ebb_integration_tests::environment::is_in_lab;
use ebb_integration_tests::lab::{Clock, Lab, host};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::ebb;
use ebb_integration_tests::report::Goal::AtMost;
use ebb_integration_tests::report::Section;
use ebb_integration_tests::service::Cgroup;
use ebb_integration_tests::{MIB, debian};

use crate::Args;
use crate::host::millis;

const FRESH: &str = "at once, MiB";
const IDLE: &str = "after 30 s of idling, MiB";
const AFTER_JOB: &str = "30 s after the job, MiB";
const WAIT: Duration = Duration::from_secs(30);
const JOBS: u32 = 6;
const LARGE_MIB: u64 = 256;
/// Each column, with its flags.
const GUESTS: [(&str, &str); 4] = [
    ("1 GiB", ""),
    ("8 GiB", "-m 8G"),
    ("1 GiB, --cold", "--cold"),
    ("8 GiB, --cold", "-m 8G --cold"),
];

pub fn measure(args: &Args) -> Section {
    if !is_in_lab() {
        let mut lab = Lab { clock: Clock::BENCHMARK, ..Lab::default() };
        debian::provide_archive(&mut lab);
        let output = lab.run_self(&format!("job-memory --rounds {}", args.rounds));
        return serde_json::from_str(&output).unwrap();
    }
    let mut section =
        Section::new("The anonymous memory of a guest of the Debian image and its VMM");
    let parent = host::cgroup("guests");
    for _ in section.rounds(args.rounds.div_ceil(2)) {
        for (column, flags) in GUESTS {
            let mut run =
                ebb(&format!("run --detach --name guest --cgroup guests {flags} --image"));
            output_of(run.arg(debian::archive()));
            follow(&mut section, column, &Cgroup::of(&parent, "guest"));
            output_of(&mut ebb("stop guest"));
        }
    }
    for ((column, _), factor) in GUESTS.into_iter().zip([1.0, 2.0]) {
        for (row, limit) in [(FRESH, 6.0), (IDLE, 6.0), (AFTER_JOB, 16.0)] {
            section.target(
                &format!("{column}, {row}"),
                section.median(row, column),
                AtMost(factor * limit),
            );
        }
    }
    section
}

fn follow(section: &mut Section, column: &str, cgroup: &Cgroup) {
    let mib = |key| cgroup.stat(key) as f64 / MIB as f64;
    section.add(FRESH, column, mib("anon"));
    sleep(WAIT);
    section.add(IDLE, column, mib("anon"));
    let mut run_job = |name: &str| {
        let cpu = host::CpuTimer::start();
        let started = Instant::now();
        output_of(&mut ebb("exec guest -- /job"));
        section.add(&format!("{name}, ms"), column, millis(started.elapsed()));
        sleep(WAIT);
        section.add(
            &format!("host CPU for {name} and the next 30 s, ms"),
            column,
            cpu.seconds() * 1000.0,
        );
        [mib("anon"), mib("kernel")]
    };
    let [after_first, kernel] = run_job("the first job");
    let [after_second, _] = run_job("the second job");
    section.add(AFTER_JOB, column, after_first);
    section.add("the host kernel's own for it then, MiB", column, kernel);
    section.add("30 s after the second job, MiB", column, after_second);
    for _ in 2..JOBS {
        output_of(&mut ebb("exec guest -- /job"));
        sleep(WAIT);
    }
    section.add(&format!("30 s after {JOBS} jobs, MiB"), column, mib("anon"));

    let before = mib("anon_thp");
    let script = format!("data = b'x' * ({LARGE_MIB} << 20); print('full', flush=True); input()");
    let mut large = Running::start(ebb("exec guest -- python3 -c").arg(script));
    large.expect("full");
    let share = (mib("anon_thp") - before) / LARGE_MIB as f64;
    section.add("of a new 256 MiB, % on huge pages", column, share * 100.0);
    large.send("\n");
    large.succeed();
}
