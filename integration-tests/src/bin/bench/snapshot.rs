//! Snapshots and clones, beside Firecracker's.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use ebb_integration_tests::api::Api;
use ebb_integration_tests::firecracker::{self, boot, built_in};
use ebb_integration_tests::lab::host::meminfo;
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{ebb, ebb_from, guest_image, run};
use ebb_integration_tests::report::Goal::{AtLeast, AtMost};
use ebb_integration_tests::report::Section;
use ebb_integration_tests::{GIB, MIB};
use serde_json::{Value, json};

use crate::Args;
use crate::firecracker::{PEER, vmms};
use crate::host::{millis, raise_file_limit};
use crate::probe::{Discard, Probe};

const LIVE: &str = "the guest's memory, MiB";
const FILE: &str = "the memory file on disk, MiB";
const CREATE: &str = "create, ms";
const LOAD: &str = "load, ms";
const REFILL: &str = "a clone writes the 896 MiB that were free, ms";
const LARGE: &str = "ebb, 8 GiB";
const BASELINE: &str = "the baseline";
const KEPT: u64 = 128 * MIB;

fn mib(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}

/// Sends a `PUT` that must succeed, and returns the milliseconds that it took.
fn timed(api: &Api, path: &str, body: Value) -> f64 {
    let started = Instant::now();
    api.send("PUT", path, &body.to_string()).expect(path);
    millis(started.elapsed())
}

/// Saves a guest of `vmm`, loads the snapshot three times, and adds the figures to `column`.
fn measure(
    section: &mut Section,
    column: &str,
    folder: &Path,
    memory_mib: u64,
    vmm: impl Fn() -> Command,
) {
    let image = guest_image();
    let state = folder.join("state");
    let memory = folder.join("memory");
    let start = |name| {
        drop(fs::remove_file(folder.join(name)));
        firecracker::start(vmm().args(["--level", "Error"]), &folder.join(name))
    };
    let (mut parent, api) = start("parent");
    let machine =
        json!({ "vcpu_count": 1, "mem_size_mib": memory_mib, "huge_pages": "Transparent" });
    api.change("PUT", "/machine-config", machine);
    api.change("PUT", "/boot-source", built_in(image.path(), &Probe::workload(GIB)));
    api.change(
        "PUT",
        "/balloon",
        json!({ "amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true }),
    );
    boot(&api);
    parent.expect("probe: ready");
    let mut parent = Probe::resume(parent, GIB);
    parent.write();
    parent.keep(KEPT);
    parent.discard(Discard::Report);
    api.change("PATCH", "/vm", json!({ "state": "Paused" }));
    section.add(LIVE, column, mib(parent.vmm.resident_data()));
    let files = json!({ "snapshot_path": state, "mem_file_path": memory });
    section.add(CREATE, column, timed(&api, "/snapshot/create", files));
    section.add(FILE, column, mib(memory.metadata().unwrap().blocks() * 512));
    drop(parent);

    for refills in [false, false, true] {
        let (clone, api) = start("clone");
        let backend = json!({ "backend_type": "File", "backend_path": memory });
        let request = json!({ "snapshot_path": state, "mem_backend": backend, "resume_vm": true });
        section.add(LOAD, column, timed(&api, "/snapshot/load", request));
        if refills {
            section.add(REFILL, column, Probe::resume(clone, GIB - KEPT).write());
        }
    }
    [state, memory].iter().for_each(|path| fs::remove_file(path).unwrap());
}

pub fn beside_firecracker(args: &Args) -> Section {
    let mut section =
        Section::new("A snapshot of a 2 GiB guest that has used 1 GiB and keeps 128 MiB");
    let folder = tempfile::tempdir_in(&args.out).unwrap();
    for _ in section.rounds(args.rounds) {
        for (index, (name, _)) in vmms(args).enumerate() {
            measure(&mut section, name, folder.path(), 2048, || vmms(args).nth(index).unwrap().1);
        }
        if let Some(binary) = &args.baseline {
            measure(&mut section, BASELINE, folder.path(), 2048, || {
                ebb_from(binary, "firecracker")
            });
        }
        measure(&mut section, LARGE, folder.path(), 8192, || ebb("firecracker"));
    }
    let extra = section.median(FILE, "ebb") - section.median(LIVE, "ebb");
    section.target("the memory file beyond the guest's memory, MiB", extra, AtMost(16.0));
    let growth = section.median(LOAD, LARGE) / section.median(LOAD, "ebb");
    section.target("load: 8 GiB ÷ 2 GiB", growth, AtMost(1.25));
    if args.baseline.is_some() {
        let ratio = section.median(LOAD, "ebb") / section.median(LOAD, BASELINE);
        section.target("load: ebb ÷ the baseline", ratio, AtMost(1.1));
    }
    for (row, least) in [(CREATE, 5.0), (LOAD, 1.0), (REFILL, 10.0)] {
        if args.firecracker.is_some() {
            let ratio = section.median(row, PEER) / section.median(row, "ebb");
            section.target(&format!("{row}: Firecracker ÷ ebb"), ratio, AtLeast(least));
        }
    }
    section
}

/// What huge pages gain a clone that fills its free memory, and cost one that touches it sparsely.
pub fn page_sizes(args: &Args) -> Section {
    const FILL: &str = "write 1 GiB of free memory, ms";
    let mut section =
        Section::new("A clone of the built-in guest, by the size of the pages of its free memory");
    let folder = tempfile::tempdir_in(&args.out).unwrap();
    let columns = [("huge pages", "thp"), ("small pages", "small")];
    for (_, backing) in columns {
        let _parent = Probe::under_ebb(&format!("--name {backing} --backing {backing}"), GIB);
        output_of(ebb(&format!("snapshot {backing}")).arg(folder.path().join(backing)));
    }
    for _ in section.rounds(args.rounds) {
        section.add(FILL, "a guest that has booted", Probe::under_ebb("", GIB).write());
        for (column, backing) in columns {
            let start = || {
                Probe::resume(
                    Running::start(ebb("run --restore").arg(folder.path().join(backing))),
                    GIB,
                )
            };
            section.add(FILL, column, start().write());
            let mut clone = start();
            clone.write_sparsely();
            section.add(
                "resident after a write to each 2 MiB of that, MiB",
                column,
                mib(clone.vmm.resident_data()),
            );
        }
    }
    let ratio =
        section.median(FILL, "huge pages") / section.median(FILL, "a guest that has booted");
    section.target("a clone's fill, over that of a guest that has booted", ratio, AtMost(1.25));
    section
}

pub fn many_clones(args: &Args) -> Section {
    const CLONES: u32 = 500;
    const GUEST: &str = "--memory 256M --workload burst,size=128M,rounds=1,cue=on";
    const LEFT: &str = "a clone that has freed everything, beyond such a guest that booted, MiB";
    let mut section = Section::new("500 clones of a built-in guest that holds 128 MiB");
    raise_file_limit();
    let folder = tempfile::tempdir_in(&args.out).unwrap();
    let mut parent = run(&format!("--name parent {GUEST}"));
    parent.send("\n");
    parent.expect("filled");
    output_of(ebb("snapshot parent").arg(folder.path()));

    let available = meminfo("MemAvailable");
    let started = Instant::now();
    let start = |_| {
        let clone = Running::start(ebb("run --restore").arg(folder.path()));
        while !clone.log().contains("starting") {
            sleep(Duration::from_micros(500));
        }
        clone
    };
    let mut clones: Vec<_> = (0..CLONES).map(start).collect();
    section.add(
        "started in a second, one after another",
        "ebb",
        f64::from(CLONES) / started.elapsed().as_secs_f64(),
    );
    let each = |bytes: u64| mib(bytes) / f64::from(CLONES);
    let anonymous = |clones: &[Running]| clones.iter().map(Running::resident_data).sum();
    section.add("anonymous memory of each, MiB", "ebb", each(anonymous(&clones)));
    let taken = available.saturating_sub(meminfo("MemAvailable")) << 10;
    section.add("the fall in the host's available memory for each, MiB", "ebb", each(taken));
    for guest in clones.iter_mut().chain([&mut parent]) {
        guest.send("\n");
        guest.expect("every page intact");
    }
    sleep(Duration::from_secs(3));
    let left = each(anonymous(&clones)) - mib(parent.resident_data());
    section.add(LEFT, "ebb", left);
    section.target(LEFT, left, AtMost(8.0));
    section
}
