//! Benchmarks of the VMM's side: how fast it discards guest memory, and how fast the guest can use
//! that memory again.

use std::time::{Duration, Instant};

use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::{self, ebb, guest_image};
use ebb_integration_tests::report::Goal::{AtLeast, AtMost};
use ebb_integration_tests::report::Section;
use ebb_integration_tests::{GIB, MIB, number_after, peers};

use crate::Args;
use crate::host::{bare_madvise, millis, wait_for_resident, warm};
use crate::probe::{Discard, Probe};

const FIRST_USE: &str = "first use";
const REPORT: &str = "report";
const REUSE_REPORTED: &str = "reuse after a report";
const IN_ORDER: &str = "inflate in order";
const SCATTERED: &str = "inflate scattered";
const REUSE_DEFLATED: &str = "reuse after deflating";

pub fn peers(args: &Args) -> Section {
    let mut section = Section::new("Milliseconds to move 1 GiB");
    let image = guest_image();
    let folder = tempfile::tempdir().unwrap();
    let workload = Probe::workload(GIB);
    let start = |vmm| match (vmm, &args.firecracker) {
        ("Firecracker", Some(binary)) => Probe::start(
            &mut peers::firecracker(binary, folder.path(), image.path(), 2048, &workload),
            GIB,
        ),
        ("QEMU", _) => Probe::start(&mut peers::qemu(image.path(), 2048, &workload), GIB),
        _ => Probe::under_ebb("", GIB),
    };
    let mut vmms = vec!["ebb", "QEMU"];
    if args.firecracker.is_some() {
        vmms.push("Firecracker");
    }

    for _ in section.rounds(args.rounds) {
        for &vmm in &vmms {
            let mut probe = start(vmm);
            section.add(FIRST_USE, vmm, probe.write());
            section.add(REPORT, vmm, probe.discard(Discard::Report));
            section.add(REUSE_REPORTED, vmm, probe.write());
            section.add(IN_ORDER, vmm, probe.discard(Discard::InOrder));
            probe.deflate();
            let reuse = probe.write();
            // Use a new guest, since the previous one may have lost its huge pages.
            probe = start(vmm);
            probe.write();
            section.add(SCATTERED, vmm, probe.discard(Discard::Scattered));
            section.add(REUSE_DEFLATED, vmm, reuse);
        }
        section.add(REPORT, "bare madvise", bare_madvise());
    }

    for (row, least) in [(IN_ORDER, 3.0), (SCATTERED, 30.0), (REUSE_DEFLATED, 20.0), (REPORT, 1.0)]
    {
        let best =
            vmms[1..].iter().map(|peer| section.median(row, peer)).fold(f64::INFINITY, f64::min);
        section.target(
            &format!("{row}: faster peer ÷ ebb"),
            best / section.median(row, "ebb"),
            AtLeast(least),
        );
    }
    let reuse = section.median(REUSE_DEFLATED, "ebb") / section.median(FIRST_USE, "ebb");
    section.target("reuse after deflating ÷ first use", reuse, AtMost(1.25));
    let report = section.median(REPORT, "ebb") / section.median(REPORT, "bare madvise");
    section.target("report ÷ bare madvise", report, AtMost(1.5));
    section
}

pub fn advice(args: &Args) -> Section {
    const REFILL: &str = "refill, ms";
    const RETURN: &str = "last free until 95% has left, s";
    let mut section = Section::new("Freeing and refilling 1 GiB every 3 s");
    for _ in section.rounds(args.rounds.div_ceil(3)) {
        for advice in ["auto", "dontneed"] {
            let workload = "burst,size=1G,hold=1s,idle=2s,rounds=6,linger=1h";
            let mut guest =
                product::run(&format!("--memory 2G --advice {advice} --workload {workload}"));
            let mut full = 0;
            for round in 1..=6 {
                let took = number_after(&guest.expect("filled"), " in ");
                full = guest.resident();
                // The first free is discarded under either advice, so only the refills after the
                // second free show a difference.
                if round > 2 {
                    section.add(REFILL, advice, took);
                }
                guest.expect("freed");
                if round < 6 {
                    std::thread::sleep(Duration::from_millis(1200));
                    warm(GIB);
                }
            }
            let freed = Instant::now();
            wait_for_resident(&guest, full - GIB / 100 * 95, Duration::from_millis(5));
            section.add(RETURN, advice, freed.elapsed().as_secs_f64());
        }
    }
    let gain = section.median(REFILL, "dontneed") / section.median(REFILL, "auto");
    section.target("refill: dontneed ÷ auto", gain, AtLeast(5.0));
    section.target(
        "seconds until 95% has left under auto",
        section.median(RETURN, "auto"),
        AtMost(30.0),
    );
    section
}

pub fn fault_around(args: &Args) -> Section {
    const REUSE: &str = "sequential reuse, ms";
    const SPARSE: &str = "pages resident for each sparse touch";
    let mut section = Section::new("Reusing 1 GiB on 4 KiB pages, by --fault-around");
    for _ in section.rounds(args.rounds) {
        for window in ["0", "16", "64", "512"] {
            let mut probe = Probe::under_ebb(
                &format!("--backing small --advice dontneed --fault-around {window}"),
                GIB,
            );
            probe.write();
            probe.discard(Discard::Report);
            section.add(REUSE, window, probe.write());
            probe.discard(Discard::Report);
            let before = probe.vmm.memory().resident;
            probe.write_sparsely();
            section.add(
                SPARSE,
                window,
                (probe.vmm.memory().resident - before) as f64 / 4096.0 / 512.0,
            );
        }
    }
    section.target(
        "sequential reuse: 0 ÷ 512",
        section.median(REUSE, "0") / section.median(REUSE, "512"),
        AtLeast(3.0),
    );
    section.target(
        "pages for each sparse touch at 512",
        section.median(SPARSE, "512"),
        AtMost(16.0),
    );
    section
}

pub fn scale(args: &Args) -> Section {
    let mut section = Section::new("Milliseconds per GiB, by the amount moved");
    let kinds =
        [(REPORT, Discard::Report), (IN_ORDER, Discard::InOrder), (SCATTERED, Discard::Scattered)];
    for _ in section.rounds(args.rounds) {
        for (column, bytes) in [("0.8 GiB", 832 * MIB), ("2 GiB", 2 * GIB), ("8 GiB", 8 * GIB)] {
            let mut probe = Probe::under_ebb("--advice dontneed", bytes);
            for (row, kind) in kinds {
                probe.write();
                section.add(row, column, probe.discard(kind) * GIB as f64 / bytes as f64);
                probe.deflate();
            }
        }
    }
    for (row, _) in kinds {
        let growth = section.median(row, "8 GiB") / section.median(row, "0.8 GiB");
        section.target(&format!("{row}: 8 GiB ÷ 0.8 GiB"), growth, AtMost(1.25));
    }
    section
}

pub fn start_up(args: &Args) -> Section {
    const TOTAL: &str = "exec until the first output";
    const OWN: &str = "the rest";
    let mut section = Section::new("Milliseconds to start the built-in guest, by its size");
    for _ in section.rounds(args.rounds) {
        for size in ["128M", "2G", "256G"] {
            let mut command = ebb(&format!("run --memory {size} --workload burst,size=2M"));
            let started = Instant::now();
            let mut guest = Running::start(command.env("RUST_LOG", "debug"));
            guest.expect("guest: started");
            let total = millis(started.elapsed());
            let in_kvm = number_after::<f64>(&guest.expect_log("KVM took"), " ") / 1e3;
            section.add(TOTAL, size, total);
            section.add("of which registering the RAM with KVM", size, in_kvm);
            section.add(OWN, size, total - in_kvm);
        }
    }
    section.target("first output at 2G, ms", section.median(TOTAL, "2G"), AtMost(50.0));
    section.target(
        "the rest: 256G ÷ 128M",
        section.median(OWN, "256G") / section.median(OWN, "128M"),
        AtMost(1.25),
    );
    section
}
