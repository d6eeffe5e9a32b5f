//! A guest that floods its queues with garbage, beside one that works.

use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::api::Api;
use crate::process::{Memory, Running, is_guest_ram};
use crate::product::run;
use crate::report::Figures;
use crate::{MIB, number_after};

/// The VMM's resident anonymous memory, excluding guest RAM.
fn own_memory(vmm: &Running) -> u64 {
    let own = vmm.mappings().into_iter().filter(|map| !is_guest_ram(map) && map.inode == 0);
    Memory::sum(own).resident
}

/// Runs the flood for `time`, after a warm-up in which the VMM's buffers reach their full size.
pub fn flood(time: Duration) -> Figures {
    let disk = tempfile::NamedTempFile::new().unwrap();
    disk.as_file().set_len(16 * MIB).unwrap();
    let mut neighbour = run("--memory 128M --workload churn,size=64M,time=0");
    let mut hostile = run(&format!(
        "--name hostile --memory 128M --workload flood --disk {}",
        disk.path().display()
    ));
    let api = Api::of("hostile");
    // Sends three requests, and returns the time that the slowest took.
    let ask = || {
        let times = ["/ebb/v1/guest", "/metrics", "/balloon"].map(|path| {
            let asked = Instant::now();
            api.fetch(path).expect(path);
            asked.elapsed()
        });
        sleep(Duration::from_millis(50));
        times.into_iter().max().unwrap()
    };
    hostile.expect("requests");
    let mut slowest = (0..20).map(|_| ask()).max().unwrap();
    let before = own_memory(&hostile);
    let started = Instant::now();
    while started.elapsed() < time {
        slowest = slowest.max(ask());
    }

    let mut figures = Figures::default();
    figures.set(
        "growth of the VMM's own memory, KiB",
        (own_memory(&hostile) as f64 - before as f64) / 1024.0,
    );
    figures.set("lines logged", hostile.log().lines().count() as f64);
    figures.set("slowest answer, ms", slowest.as_secs_f64() * 1e3);
    figures.set_mib("reported, MiB", api.status("/discards/reported_bytes"));
    // Check that both guests are still running. The neighbour verifies every page on each pass.
    for (guest, line) in [(&mut neighbour, "pages/s"), (&mut hostile, "requests")] {
        guest.skip_output();
        guest.expect(line);
    }
    figures.set(
        "requests, millions",
        number_after::<f64>(&hostile.expect("requests"), "flood:") / 1e6,
    );
    assert_eq!(disk.as_file().metadata().unwrap().len(), 16 * MIB);
    figures
}
