//! Debian's libvirtd in the lab host.

use std::fs;
use std::process::Command;

use crate::eventually;
use crate::lab::{self, Lab, host};
use crate::peers::provide_qemu;
use crate::process::{Running, output_of};

/// Gives a lab host libvirtd, virsh and QEMU.
pub fn provide(lab: &mut Lab) {
    provide_qemu(lab);
    // libvirt needs QEMU's TCG module to probe QEMU's capabilities.
    let module = "/usr/lib/x86_64-linux-gnu/qemu/accel-tcg-x86_64.so";
    lab.root.add_program(module, module.as_ref());
    for file in [
        "usr/sbin/libvirtd",
        "usr/bin/virsh",
        "usr/lib/x86_64-linux-gnu/libvirt/connection-driver/libvirt_driver_qemu.so",
    ] {
        lab.root.add_packaged("libvirt", file);
    }
    let cpu_map = lab::packaged("libvirt", "x86_features.xml").with_file_name("");
    for file in fs::read_dir(cpu_map).unwrap().flatten() {
        lab.root.add(
            std::path::Path::new("/usr/share/libvirt/cpu_map").join(file.file_name()),
            fs::read(file.path()).unwrap(),
        );
    }
    lab.root
        .add("/etc/passwd", "root:x:0:0::/:/bin/sh\nlibvirt-qemu:x:64055:64055::/:/bin/false\n");
    lab.root.add("/etc/group", "root:x:0:\nkvm:x:36:\nlibvirt-qemu:x:64055:\n");
    lab.root
        .add("/etc/libvirt/libvirtd.conf", "auth_unix_ro = \"none\"\nauth_unix_rw = \"none\"\n");
    let settings = [
        "user = \"root\"",
        "group = \"root\"",
        "namespaces = []",
        "security_driver = \"none\"",
        "stdio_handler = \"file\"",
        "",
    ];
    lab.root.add("/etc/libvirt/qemu.conf", settings.join("\n"));
}

/// Starts the daemon, and waits until it answers.
pub fn start() -> Running {
    host::change(
        "mkdir -p /var/lib /var/log /var/cache; ln -sfn /run /var/run; echo +cpu +memory >/sys/fs/cgroup/cgroup.subtree_control",
    );
    let daemon = Running::start(&mut Command::new("/usr/sbin/libvirtd"));
    let answer = || (Command::new("virsh").arg("list").output().unwrap(), daemon.log());
    eventually("libvirtd to answer", answer, |(output, _)| output.status.success());
    daemon
}

/// Runs virsh with these space-separated arguments.
#[track_caller]
pub fn virsh(arguments: &str) -> String {
    output_of(Command::new("virsh").args(arguments.split_whitespace()))
}
