//! The built-in guest under other VMMs, each set up to give memory back as well as it can.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use crate::lab::{self, Lab};

/// Gives a lab host QEMU and its firmware. They keep their usual paths, since QEMU looks for the
/// firmware relative to its binary.
pub fn provide_qemu(lab: &mut Lab) {
    lab.root.add_program("/usr/bin/qemu-system-x86_64", &lab::program("qemu-system-x86_64"));
    for file in [
        "seabios/bios-256k.bin",
        "seabios/bios.bin",
        "seabios/bios-microvm.bin",
        "qemu/kvmvapic.bin",
        "qemu/linuxboot_dma.bin",
        "qemu/pvh.bin",
        "qemu/qboot.rom",
    ] {
        let path = format!("/usr/share/{file}");
        lab.root.add(&path, std::fs::read(&path).expect(&path));
    }
}

/// QEMU's microvm with a reporting balloon, whose ID is `balloon`. Its RAM is on transparent huge
/// pages by default.
pub fn qemu(image: &Path, memory_mib: u64, workload: &str) -> Command {
    let accelerator = if lab::has_kvm() { ["kvm", "host"] } else { ["tcg", "max"] };
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(["-accel", accelerator[0], "-cpu", accelerator[1], "-M", "microvm,acpi=off"])
        .args(["-global", "virtio-mmio.force-legacy=false", "-nodefaults", "-no-reboot"])
        .args(["-device", "virtio-balloon-device,id=balloon,free-page-reporting=on"])
        .args(["-display", "none", "-serial", "stdio", "-m", &memory_mib.to_string()])
        .args(["-append", &format!("ebb.workload={workload}"), "-kernel"])
        .arg(image);
    qemu
}

/// Firecracker on transparent huge pages, with a reporting balloon. Its files go in `folder`.
pub fn firecracker(
    binary: &Path,
    folder: &Path,
    image: &Path,
    memory_mib: u64,
    workload: &str,
) -> Command {
    let config = json!({
        "boot-source": { "kernel_image_path": image, "boot_args": format!("ebb.workload={workload}") },
        "drives": [],
        "machine-config": { "vcpu_count": 1, "mem_size_mib": memory_mib, "huge_pages": "Transparent" },
        "balloon": { "amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true },
    });
    let path = folder.join("firecracker.json");
    std::fs::write(&path, config.to_string()).unwrap();
    let mut firecracker = Command::new(binary);
    firecracker.args(["--no-api", "--level", "Error", "--config-file"]).arg(path);
    firecracker
}
