//! The VMMs and settings that are compared. Each boots the same kernel and initramfs, with free
//! page reporting and with the image on pmem.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::environment::is_in_lab;
use crate::lab::{COMMAND_LINE, Kernel, Lab, SERVE};
use crate::{linux, peers, product};

/// The size of each guest.
pub const GUEST_MIB: u64 = 1024;
/// The address of a guest that has a tap, in a network of 24 bits.
pub const GUEST_ADDRESS: &str = "192.0.2.2";

/// The name of a peer's control socket, in the guest's folder.
pub(super) const SOCKET: &str = "socket";

/// What runs a guest.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Vmm {
    /// `ebb run --kernel`.
    Ebb,
    /// `ebb run --image`.
    EbbImage,
    /// The installed QEMU.
    Qemu,
    /// This Firecracker binary.
    Firecracker(PathBuf),
}

/// A VMM and its settings.
#[derive(Clone, Serialize, Deserialize)]
pub struct Setup {
    /// The VMM that runs the guests.
    pub vmm: Vmm,
    /// Whether the guest reports single pages, and not only blocks of 2 MiB. A peer then gets no
    /// huge pages, since khugepaged would fill in what has been reported.
    pub reports_single_pages: bool,
    /// The flags of `ebb host`, if that manages the guests.
    pub service: Option<String>,
}

/// The name, the files and the tap of one guest.
pub(super) struct Parts<'a> {
    pub name: &'a str,
    pub initramfs: &'a Path,
    pub image: &'a Path,
    pub scratch: &'a Path,
    pub tap: Option<&'a str>,
}

impl Setup {
    /// Gives a lab host what these guests need. Returns the same setup with the paths that apply
    /// inside that host.
    pub fn provide(&self, lab: &mut Lab) -> Self {
        let mut inside = self.clone();
        super::provide(lab);
        match &mut inside.vmm {
            Vmm::Ebb => {}
            Vmm::EbbImage => super::provide_archive(lab),
            Vmm::Qemu => peers::provide_qemu(lab),
            Vmm::Firecracker(binary) => {
                lab.root.add_program("/bin/firecracker", binary);
                *binary = "/bin/firecracker".into();
            }
        }
        inside
    }

    /// The command that runs a guest, with its console on standard input and output.
    pub(super) fn command(&self, parts: &Parts<'_>) -> Command {
        // ebb's default command line has this argument. Without it a guest keeps free pages on its
        // per-CPU lists, where they are not reported.
        let mut kernel_arguments = "sysctl.vm.percpu_pagelist_high_fraction=256".to_owned();
        if self.reports_single_pages {
            kernel_arguments += " page_reporting.page_reporting_order=0";
        }
        let command_line = format!("{COMMAND_LINE} {kernel_arguments}");
        let mut peer = match &self.vmm {
            Vmm::Ebb => return ebb(parts, &kernel_arguments),
            Vmm::EbbImage => return ebb_image(parts),
            Vmm::Qemu => qemu(parts, &command_line),
            Vmm::Firecracker(binary) => self.firecracker(binary, parts, &command_line),
        };
        if self.reports_single_pages {
            // SAFETY: this makes one system call, which is safe between fork and exec.
            unsafe { peer.pre_exec(|| Ok(rustix::thread::disable_transparent_huge_pages(true)?)) };
        }
        peer
    }

    fn firecracker(&self, binary: &Path, parts: &Parts<'_>, command_line: &str) -> Command {
        let interfaces = parts.tap.map(|tap| json!({ "iface_id": "eth0", "host_dev_name": tap }));
        let config = json!({
            "boot-source": {
                "kernel_image_path": Kernel::Cloud.path(),
                "initrd_path": parts.initramfs,
                "boot_args": command_line,
            },
            "drives": [{ "drive_id": "scratch", "path_on_host": parts.scratch, "is_root_device": false }],
            "pmem": [{ "id": "image", "path_on_host": parts.image, "read_only": true }],
            "network-interfaces": interfaces.as_slice(),
            "machine-config": {
                "vcpu_count": 1,
                "mem_size_mib": GUEST_MIB,
                "huge_pages": if self.reports_single_pages { "None" } else { "Transparent" },
            },
            "balloon": {
                "amount_mib": 0,
                "deflate_on_oom": true,
                "free_page_reporting": true,
                "stats_polling_interval_s": if self.service.is_some() { 60 } else { 0 },
            },
        });
        let path = parts.scratch.with_extension("json");
        std::fs::write(&path, config.to_string()).unwrap();
        let mut command = Command::new(binary);
        command.args(["--api-sock", SOCKET, "--level", "Error", "--enable-pci"]);
        command.arg("--config-file").arg(path);
        command
    }
}

fn ebb(parts: &Parts<'_>, kernel_arguments: &str) -> Command {
    let mut flags = format!("--name {} --memory {GUEST_MIB}M", parts.name);
    flags.extend(parts.tap.map(|tap| format!(" --net {tap}")));
    let mut ebb = linux::command(Kernel::Cloud, parts.initramfs, &flags, kernel_arguments);
    ebb.arg("--pmem").arg(parts.image).arg("--disk").arg(parts.scratch);
    ebb
}

/// Returns `ebb run --image` with these flags. The guest has the same kernel as the guests of the
/// other setups, and like them has no CPU mitigations.
pub(super) fn run_image(flags: &str) -> Command {
    let mut ebb = product::ebb(&format!("run --cmdline mitigations=off {flags}"));
    // In a lab host that kernel is installed, so ebb finds it.
    if !is_in_lab() {
        ebb.arg("--kernel").arg(Kernel::Cloud.path());
    }
    ebb.arg("--image").arg(super::archive());
    ebb
}

fn ebb_image(parts: &Parts<'_>) -> Command {
    let network = parts.tap.map(|tap| format!("--net {tap} --ip {GUEST_ADDRESS}/24"));
    let mut ebb = run_image(&format!("--name {} {}", parts.name, network.unwrap_or_default()));
    ebb.args(["--", "sh", "-c", SERVE]);
    ebb
}

fn qemu(parts: &Parts<'_>, command_line: &str) -> Command {
    let image = parts.image.display();
    let bytes = parts.image.metadata().unwrap().len();
    let pmem =
        format!("memory-backend-file,id=image,share=on,readonly=on,size={bytes},mem-path={image}");
    // The range for pmem lies above 4 GiB, which would make Linux set 64 MiB aside for bounce
    // buffers.
    let command_line = &format!("{command_line} swiotlb=noforce");
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.args(["-accel", "kvm", "-cpu", "host", "-nodefaults", "-no-reboot", "-M", "q35"])
        .args(["-m", &format!("{GUEST_MIB}M,maxmem=4G")])
        .args(["-display", "none", "-serial", "stdio", "-append", command_line])
        .args(["-device", "virtio-balloon-pci,free-page-reporting=on,deflate-on-oom=on"])
        .args(["-object", &pmem, "-device", "virtio-pmem-pci,memdev=image"])
        .args([
            "-drive",
            &format!("if=virtio,format=raw,cache=none,file={}", parts.scratch.display()),
        ])
        .args(["-qmp", &format!("unix:{SOCKET},server=on,wait=off")])
        .arg("-kernel")
        .arg(Kernel::Cloud.path())
        .arg("-initrd")
        .arg(parts.initramfs);
    if let Some(tap) = parts.tap {
        qemu.args(["-netdev", &format!("tap,id=net,ifname={tap},script=no,downscript=no")])
            .args(["-device", "virtio-net-pci,netdev=net,romfile="]);
    }
    qemu
}
