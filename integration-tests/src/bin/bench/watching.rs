//! What it costs to watch many idle guests.

use std::io::Read;
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use ebb_integration_tests::process::output_of;
use ebb_integration_tests::product::{ebb, run};
use ebb_integration_tests::report::Goal::AtMost;
use ebb_integration_tests::report::Section;
use ebb_integration_tests::service::Service;
use ebb_integration_tests::terminal;
use rustix::termios::{Winsize, tcsetwinsize};

use crate::host::raise_file_limit;

const GUESTS: u32 = 1000;
/// After this time the service counts the guests as sleeping, and polls them at its slowest rate.
const SETTLE_TIME: Duration = Duration::from_secs(200);
/// The length of each measurement. The service polls each guest once in this time.
const WATCH: Duration = Duration::from_secs(120);
const ALL: &str = "all of them, % of a core";

/// The CPU time of a process, to the nanosecond. `/proc/PID/stat` is too coarse, since an idle VMM
/// uses less than a clock tick.
fn cpu(pid: i32) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let times =
        threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
    Duration::from_nanos(
        times.map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap()).sum(),
    )
}

pub fn cost() -> Section {
    let mut section = Section::new("Watching 1,000 idle guests");
    // The pipes of 1,000 guests take more file descriptors than the usual limit allows.
    raise_file_limit();
    let start = |_| {
        let mut guest = run("--memory 64M --backing small --workload burst,size=4K,hold=1h");
        guest.expect("filled");
        guest
    };
    let guests: Vec<_> = (0..GUESTS).map(start).collect();
    let service = Service::start("");
    service.wait_until("every guest", || service.sum("ebb_guest_up", "") == f64::from(GUESTS));
    sleep(SETTLE_TIME);

    let mut watch = |column, top: Option<i32>| {
        let read = || {
            [
                guests.iter().map(|guest| cpu(guest.pid())).sum(),
                cpu(service.process.pid()),
                top.map_or(Duration::ZERO, cpu),
            ]
        };
        let before = read();
        let started = Instant::now();
        sleep(WATCH);
        let after = read();
        let time = started.elapsed();
        let shares =
            [0, 1, 2].map(|part| (after[part] - before[part]).div_duration_f64(time) * 100.0);
        let rows = ["the VMMs, % of a core", "the service, % of a core", "ebb top, % of a core"];
        for (row, share) in rows.into_iter().zip(shares) {
            section.add(row, column, share);
        }
        section.add(ALL, column, shares.iter().sum());
    };
    watch("alone", None);
    let (mut screen, terminal) = terminal::open();
    tcsetwinsize(&terminal, Winsize { ws_row: 50, ws_col: 160, ws_xpixel: 0, ws_ypixel: 0 })
        .unwrap();
    let mut top = ebb("top").stdin(terminal.try_clone().unwrap()).stdout(terminal).spawn().unwrap();
    // Drain the terminal, so that `ebb top` never blocks on its output.
    thread::spawn(move || while screen.read(&mut [0; 4096]).is_ok_and(|length| length > 0) {});
    watch("with ebb top", Some(top.id().cast_signed()));
    assert!(top.try_wait().unwrap().is_none(), "ebb top has ended");
    top.kill().and_then(|()| top.wait()).unwrap();

    for _ in 0..5 {
        let started = Instant::now();
        let table = output_of(&mut ebb("ls"));
        section.add("ebb ls, s", "alone", started.elapsed().as_secs_f64());
        assert_eq!(table.matches(" running ").count(), guests.len());
    }
    for (row, column, most) in
        [(ALL, "alone", 2.0), (ALL, "with ebb top", 10.0), ("ebb ls, s", "alone", 0.5)]
    {
        section.target(&format!("{column}: {row}"), section.median(row, column), AtMost(most));
    }
    section
}
