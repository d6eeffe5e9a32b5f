//! The VMMs and settings that are compared. Each boots the same kernel and initramfs, with free page reporting.

use std::path::Path;
use std::process::Command;

use clap::ValueEnum;
use ebb_integration_tests::lab::{COMMAND_LINE, Kernel, SERVE};
use ebb_integration_tests::{debian, linux, product};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub const GUEST_MIB: u64 = 1024;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Setup {
    /// ebb and `ebb host` with their defaults
    Ebb,
    /// The same, with the image on --pmem
    EbbPmem,
    /// `ebb run --image` and `ebb host`, with no other flag
    EbbImage,
    /// The defaults, and no swap
    EbbNoSwap,
    /// `ebb park` after each job, with the image on --pmem and without `ebb host`
    EbbPark,
    /// For `clones`: the image on --pmem, and single pages reported
    EbbBest,
    /// Firecracker with its defaults
    Firecracker,
    /// The same with the image on pmem, and single pages reported
    FirecrackerBest,
    /// QEMU with its defaults
    Qemu,
    /// The same with the image on pmem, single pages reported, no huge pages, and a direct scratch disk
    QemuBest,
    /// Firecracker with its defaults and balloon statistics, under `ebb host --manage`
    FirecrackerManaged,
    /// QEMU with its defaults and deflate-on-OOM, under `ebb host --manage`
    QemuManaged,
}

/// The names of these in a guest's folder.
pub const SCRATCH: &str = "scratch";
pub const SOCKET: &str = "socket";

/// What one guest is made of.
pub struct Parts<'a> {
    pub name: &'a str,
    pub initramfs: &'a Path,
    pub image: &'a Path,
    pub scratch: &'a Path,
}

impl Setup {
    pub fn title(self) -> &'static str {
        match self {
            Self::Ebb => "ebb",
            Self::EbbPmem => "ebb, pmem",
            Self::EbbImage => "ebb, --image",
            Self::EbbNoSwap => "ebb, no swap",
            Self::EbbPark => "ebb park, pmem",
            Self::EbbBest => "ebb, tuned",
            Self::FirecrackerManaged => "Firecracker, managed",
            Self::QemuManaged => "QEMU, managed",
            Self::Firecracker => "Firecracker",
            Self::FirecrackerBest => "Firecracker, tuned",
            Self::Qemu => "QEMU",
            Self::QemuBest => "QEMU, tuned",
        }
    }

    pub fn is_ebb(self) -> bool {
        matches!(
            self,
            Self::Ebb
                | Self::EbbPmem
                | Self::EbbImage
                | Self::EbbNoSwap
                | Self::EbbPark
                | Self::EbbBest
        )
    }

    pub fn has_service(self) -> bool {
        matches!(self, Self::Ebb | Self::EbbPmem | Self::EbbImage | Self::EbbNoSwap)
            || self.unmanaged().is_some()
    }

    /// For a peer under `ebb host`, the same peer alone.
    pub fn unmanaged(self) -> Option<Self> {
        match self {
            Self::FirecrackerManaged => Some(Self::Firecracker),
            Self::QemuManaged => Some(Self::Qemu),
            _ => None,
        }
    }

    pub fn is_firecracker(self) -> bool {
        matches!(self, Self::Firecracker | Self::FirecrackerBest | Self::FirecrackerManaged)
    }

    pub fn is_tuned_peer(self) -> bool {
        matches!(self, Self::FirecrackerBest | Self::QemuBest)
    }

    pub fn has_pmem(self) -> bool {
        self.is_tuned_peer()
            || matches!(self, Self::EbbPmem | Self::EbbImage | Self::EbbPark | Self::EbbBest)
    }

    /// The command that runs a guest, with its console on standard input and output.
    pub fn command(self, parts: &Parts<'_>, firecracker: Option<&Path>) -> Command {
        // This is in ebb's default command line. Without it a guest keeps free pages back from reporting.
        let mut kernel_arguments = "sysctl.vm.percpu_pagelist_high_fraction=256".to_owned();
        if self.is_tuned_peer() || self == Self::EbbBest {
            kernel_arguments += " page_reporting.page_reporting_order=0";
        }
        let command_line = format!("{COMMAND_LINE} {kernel_arguments}");
        match firecracker {
            _ if self == Self::EbbImage => {
                let mut ebb = product::ebb(&format!("run --name {} --image", parts.name));
                ebb.arg(debian::archive()).args(["--", "sh", "-c", SERVE]);
                ebb
            }
            _ if self.is_ebb() => self.ebb(parts, &kernel_arguments),
            Some(binary) if self.is_firecracker() => self.firecracker(binary, parts, &command_line),
            _ => self.qemu(parts, &command_line),
        }
    }

    fn ebb(self, parts: &Parts<'_>, kernel_arguments: &str) -> Command {
        let flags = format!("--name {} --memory {GUEST_MIB}M", parts.name);
        let mut ebb = linux::command(Kernel::Cloud, parts.initramfs, &flags, kernel_arguments);
        if self.has_pmem() {
            ebb.arg("--pmem").arg(parts.image);
        } else {
            ebb.arg("--disk").arg(format!("{},ro", parts.image.display()));
        }
        ebb.arg("--disk").arg(parts.scratch);
        ebb
    }

    fn firecracker(self, binary: &Path, parts: &Parts<'_>, command_line: &str) -> Command {
        let drive = |id, path: &Path, is_read_only| json!({ "drive_id": id, "path_on_host": path, "is_root_device": false, "is_read_only": is_read_only });
        let mut config = json!({
            "boot-source": {
                "kernel_image_path": Kernel::Cloud.path(),
                "initrd_path": parts.initramfs,
                "boot_args": command_line,
            },
            "drives": [drive("image", parts.image, true), drive("scratch", parts.scratch, false)],
            "machine-config": { "vcpu_count": 1, "mem_size_mib": GUEST_MIB },
            "balloon": { "amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true },
        });
        if self.has_pmem() {
            config["drives"] = json!([drive("scratch", parts.scratch, false)]);
            config["pmem"] =
                json!([{ "id": "image", "path_on_host": parts.image, "read_only": true }]);
        }
        if self == Self::FirecrackerManaged {
            config["balloon"]["stats_polling_interval_s"] = 60.into();
        }
        // A clone has a copy under the same name, in a folder of its own.
        config["drives"].as_array_mut().unwrap().last_mut().unwrap()["path_on_host"] =
            SCRATCH.into();
        let path = parts.scratch.with_extension("json");
        std::fs::write(&path, config.to_string()).unwrap();
        let mut firecracker = Command::new(binary);
        firecracker.args(["--api-sock", SOCKET, "--level", "Error", "--config-file"]).arg(path);
        firecracker
    }

    fn qemu(self, parts: &Parts<'_>, command_line: &str) -> Command {
        let (image, scratch) = (parts.image.display(), parts.scratch.display());
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(["-accel", "kvm", "-cpu", "host", "-nodefaults", "-no-reboot"])
            .args(["-display", "none", "-serial", "stdio", "-append", command_line])
            .args([
                "-device",
                &format!(
                    "virtio-balloon-pci,free-page-reporting=on,deflate-on-oom={}",
                    self == Self::QemuManaged
                ),
            ])
            .args(["-qmp", &format!("unix:{SOCKET},server=on,wait=off")])
            .arg("-kernel")
            .arg(Kernel::Cloud.path())
            .arg("-initrd")
            .arg(parts.initramfs);
        if self.has_pmem() {
            let bytes = parts.image.metadata().unwrap().len();
            let pmem = format!(
                "memory-backend-file,id=image,share=on,readonly=on,size={bytes},mem-path={image}"
            );
            // A memfd gets no huge pages by default, so khugepaged does not fill in what has been reported.
            qemu.args(["-M", "q35,memory-backend=ram", "-m", &format!("{GUEST_MIB}M,maxmem=4G")])
                .args(["-object", &format!("memory-backend-memfd,id=ram,size={GUEST_MIB}M")])
                .args(["-object", &pmem, "-device", "virtio-pmem-pci,memdev=image"])
                .args(["-drive", &format!("if=virtio,format=raw,cache=none,file={scratch}")]);
        } else {
            qemu.args(["-M", "q35", "-m", &format!("{GUEST_MIB}M")])
                .args(["-drive", &format!("if=virtio,format=raw,readonly=on,file={image}")])
                .args(["-drive", &format!("if=virtio,format=raw,file={scratch}")]);
        }
        qemu
    }
}
