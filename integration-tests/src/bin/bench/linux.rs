//! What the VMM itself costs: idle, under a hostile guest, and under stock Linux.

use std::collections::HashMap;
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, Lab, Shell};
use ebb_integration_tests::process::{Running, is_guest_ram, shell};
use ebb_integration_tests::product::{self, run};
use ebb_integration_tests::report::Goal::AtMost;
use ebb_integration_tests::report::Section;
use ebb_integration_tests::{MIB, firecracker, linux, trials};
use serde_json::json;

use crate::Args;

/// The nanoseconds of CPU time that each of a process's threads has used, by thread ID.
fn cpu_nanos_by_thread(process: &Running) -> HashMap<i32, u64> {
    let tasks = procfs::process::Process::new(process.pid()).unwrap().tasks().unwrap().flatten();
    tasks.filter_map(|task| Some((task.tid, task.schedstat().ok()?.sum_exec_runtime))).collect()
}

pub fn idle(args: &Args) -> Section {
    const PRIVATE: &str = "private memory beside guest RAM, MiB";
    const CPU: &str = "% of a core";
    const COLUMNS: [&str; 2] = ["ebb run", "ebb firecracker"];
    let mut section = Section::new("An idle VMM beside a second, after serving some requests");
    let image = product::guest_image();
    let folder = tempfile::tempdir().unwrap();
    let start = |column: &str, name: &str| {
        let workload = "burst,size=1G,hold=0,idle=1h";
        let socket = folder.path().join(name);
        let (mut guest, api) = if column == COLUMNS[0] {
            (run(&format!("--name {name} --memory 2G --workload {workload}")), Api::of(name))
        } else {
            let (guest, api) = firecracker::start(&mut product::ebb("firecracker"), &socket);
            api.change("PUT", "/machine-config", json!({ "vcpu_count": 1, "mem_size_mib": 2048 }));
            api.change("PUT", "/boot-source", firecracker::built_in(image.path(), workload));
            api.change(
                "PUT",
                "/vsock",
                json!({ "guest_cid": 3, "uds_path": socket.with_extension("v") }),
            );
            firecracker::boot(&api);
            (guest, api)
        };
        guest.expect("freed");
        for path in ["/metrics", "/vm/config", "/ebb/v1/guest"].repeat(10) {
            api.get(path);
        }
        guest
    };
    for column in section.rounds(args.rounds.div_ceil(2)).flat_map(|_| COLUMNS) {
        let guest = start(column, "idle");
        let _second = start(column, "second");
        std::thread::sleep(Duration::from_secs(2));

        let own = guest.mappings().into_iter().filter(|map| !is_guest_ram(map));
        let private = own
            .flat_map(|map| ["Private_Clean", "Private_Dirty"].map(|name| map.extension.map[name]));
        section.add(PRIVATE, column, private.sum::<u64>() as f64 / MIB as f64);

        let before = cpu_nanos_by_thread(&guest);
        let started = Instant::now();
        std::thread::sleep(Duration::from_secs(10));
        let after = cpu_nanos_by_thread(&guest);
        let used: u64 =
            after.iter().map(|(tid, total)| total - before.get(tid).unwrap_or(&0)).sum();
        section.add(CPU, column, used as f64 / started.elapsed().as_nanos() as f64 * 100.0);
    }
    for column in COLUMNS {
        section.target(
            &format!("{column}: {PRIVATE}"),
            section.median(PRIVATE, column),
            AtMost(2.0),
        );
        section.target(&format!("{column}: {CPU}"), section.median(CPU, column), AtMost(0.1));
    }
    section
}

pub fn flood() -> Section {
    let mut section =
        Section::new("A guest that floods its balloon and its disk with garbage for 60 s");
    let figures = trials::flood::flood(Duration::from_secs(60));
    section.add_all("ebb", &figures);
    for (row, most) in [
        ("growth of the VMM's own memory, KiB", 256.0),
        ("lines logged", 20.0),
        ("slowest answer, ms", 100.0),
    ] {
        section.target(row, figures[row], AtMost(most));
    }
    section
}

const DISK: &str = "/tmp/disk";
const QEMU_FIRMWARE: [&str; 3] = ["bios-microvm.bin", "linuxboot_dma.bin", "kvmvapic.bin"];

fn boot_under_qemu() -> Shell {
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(["-L", "/firmware", "-enable-kvm", "-cpu", "host", "-M", "microvm", "-m", "512"])
        .args(["-global", "virtio-mmio.force-legacy=false", "-nodefaults", "-no-reboot"])
        .args(["-display", "none", "-serial", "stdio", "-device", "virtio-rng-device"])
        .args(["-device", "virtio-balloon-device,free-page-reporting=on"])
        .args(["-drive", &format!("id=disk,file={DISK},format=raw,if=none")])
        .args(["-device", "virtio-blk-device,drive=disk"])
        .args(["-append", lab::COMMAND_LINE, "-initrd", linux::INITRAMFS, "-kernel"])
        .arg(lab::Kernel::Cloud.path());
    Shell::attach(Running::start(&mut qemu))
}

pub fn beside_qemu(args: &Args) -> Section {
    if !ebb_integration_tests::environment::is_in_lab() {
        eprintln!("Booting Linux under each VMM in the lab host; this takes some minutes");
        let mut lab = Lab::default();
        linux::provide(&mut lab);
        lab.root.add_programs(&["qemu-system-x86_64"]);
        for name in QEMU_FIRMWARE {
            let path = shell(&format!(
                "find -L $(qemu-system-x86_64 -L help) -name {name} 2>/dev/null | head -n 1"
            ));
            lab.root.add(format!("/firmware/{name}"), fs::read(path.trim()).unwrap());
        }
        return serde_json::from_str(&lab.run_self(&format!("linux --rounds {}", args.rounds)))
            .unwrap();
    }

    let mut section =
        Section::new("Debian's kernel in the lab host, with its disk in the host's memory");
    shell(&format!("dd if=/dev/zero of={DISK} bs=1M count=256"));
    for _ in section.rounds(args.rounds) {
        for vmm in ["ebb", "QEMU microvm"] {
            let started = Instant::now();
            let mut guest = if vmm == "ebb" {
                linux::boot(&format!("--disk {DISK}"), "")
            } else {
                boot_under_qemu()
            };
            section.add("exec until a shell, s", vmm, started.elapsed().as_secs_f64());
            for (row, units, arguments) in [
                (
                    "read in 1 MiB, MiB/s",
                    256.0,
                    "if=/dev/vda of=/dev/null iflag=direct bs=1M count=256",
                ),
                (
                    "write in 1 MiB, MiB/s",
                    256.0,
                    "if=/dev/zero of=/dev/vda oflag=direct bs=1M count=256 conv=fsync",
                ),
                (
                    "read in 4 KiB, requests/s",
                    2000.0,
                    "if=/dev/vda of=/dev/null iflag=direct bs=4k count=2000",
                ),
            ] {
                let started = Instant::now();
                guest.run(&format!("dd {arguments}"));
                section.add(row, vmm, units / started.elapsed().as_secs_f64());
            }
        }
    }
    section
}
