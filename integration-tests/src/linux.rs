//! Debian's stock kernel as a guest of ebb.

use std::path::Path;
use std::process::Command;

use crate::lab::{self, COMMAND_LINE, Clock, Kernel, Lab, Root, Shell};
use crate::process::Running;
use crate::product::ebb;

/// Where a lab host has the guest's initramfs.
pub const INITRAMFS: &str = "/guest/initramfs";

/// The guest's initramfs, with a driver for each of ebb's devices.
pub fn root() -> Root {
    root_for(Kernel::Cloud)
}

/// Like [`root`], with the modules of `kernel`.
pub fn root_for(kernel: Kernel) -> Root {
    let devices = ["virtio_mmio", "virtio_balloon", "virtio_blk", "virtio_net", "virtio-rng"];
    Root::new(kernel, &devices, &["button", "evdev", "pvpanic-mmio"])
}

/// The initramfs, with Redis.
pub fn root_with_redis() -> Root {
    let mut root = root();
    root.add_programs(&["redis-cli"]);
    // Debian's server is this program under another name.
    root.add_program("/bin/redis-server", &lab::program("redis-check-rdb"));
    root
}

/// Gives a lab host what [`boot`] needs, and curl.
pub fn provide(lab: &mut Lab) {
    lab.root.add_kernel(Kernel::Cloud);
    lab.root.add(INITRAMFS, root().archive());
    lab.root.add_programs(&["curl"]);
}

/// Like [`provide`], and gives the lab host two CPUs, so that a guest's vCPUs run in parallel.
pub fn provide_with_two_cpus(lab: &mut Lab) {
    provide(lab);
    lab.clock = Clock::Real { cpus: 2 };
}

/// A command that prints what `yes | head -c BYTES` would. BusyBox's `head` copies byte by byte,
/// which takes the lab host a third of a second for each MiB.
pub fn yes(bytes: u64) -> String {
    format!(
        r#"yes "$(yes | head -c 4095)" | dd bs=64k count={bytes} iflag=fullblock,count_bytes status=none"#
    )
}

/// Whether this machine's KVM can run a Linux guest.
pub fn can_boot_here() -> bool {
    let cpu = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    lab::has_kvm() && cpu.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
}

/// Runs a test of a Linux guest on this machine if its KVM can run one, and in the lab host if not.
#[track_caller]
pub fn with_kvm(body: impl FnOnce()) {
    if can_boot_here() { body() } else { lab::inside_with(provide, body) }
}

/// Boots a Linux guest from its `vmlinuz`, with space-separated arguments for `ebb run` and for the
/// kernel.
#[track_caller]
pub fn boot(arguments: &str, kernel_arguments: &str) -> Shell {
    boot_with(root, arguments, kernel_arguments)
}

/// Like [`boot`], with another initramfs. In a lab host `root` is not called, so the host must have
/// been given that initramfs as [`INITRAMFS`].
#[track_caller]
pub fn boot_with(root: fn() -> Root, arguments: &str, kernel_arguments: &str) -> Shell {
    let built = (!crate::environment::is_in_lab()).then(|| root().to_file());
    let initramfs = built.as_ref().map_or(Path::new(INITRAMFS), |file| file.path());
    Shell::attach(Running::start(&mut command(
        Kernel::Cloud,
        initramfs,
        arguments,
        kernel_arguments,
    )))
}

/// The `ebb run` that boots a kernel, with space-separated arguments for ebb and for the kernel.
pub fn command(
    kernel: Kernel,
    initramfs: &Path,
    arguments: &str,
    kernel_arguments: &str,
) -> Command {
    let mut command = ebb(&format!("run {arguments}"));
    command.arg("--kernel").arg(kernel.path()).arg("--initrd").arg(initramfs);
    command.args(["--cmdline", &format!("{COMMAND_LINE} {kernel_arguments}")]);
    command
}
