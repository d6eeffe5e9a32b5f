//! The Go program in `integration-tests/sdk`, which uses firecracker-go-sdk.

use std::path::{Path, PathBuf};
use std::process::Command;

use ebb_integration_tests::environment::{checkout, is_in_lab};
use ebb_integration_tests::lab::{self, COMMAND_LINE, Kernel, Lab, Root, Shell, host};
use ebb_integration_tests::process::{Running, output_of};
use ebb_integration_tests::product::{binary, guest_image, runtime_dir};
use ebb_integration_tests::{MIB, eventually, linux, number_after};
use rustix::process::Signal;

use super::HOLDING;

/// The path of the Go program. Outside a lab host, this builds it first.
fn program() -> PathBuf {
    if is_in_lab() {
        return "/bin/sdk".into();
    }
    let program = checkout().join("target/lab/sdk");
    let mut go = Command::new(lab::program("go"));
    go.current_dir(checkout().join("integration-tests/sdk")).env("CGO_ENABLED", "0");
    output_of(go.args(["build", "-buildvcs=false", "-o"]).arg(&program));
    program
}

fn orchestrator(folder: &Path, kernel: &Path, boot_args: &str) -> Command {
    let link = folder.join("firecracker");
    std::os::unix::fs::symlink(binary(), &link).unwrap();
    let mut command = Command::new(program());
    command.arg("-binary").arg(link).arg("-folder").arg(folder).arg("-kernel").arg(kernel);
    command.args(["-boot-args", boot_args]).env("EBB_RUNTIME_DIR", runtime_dir());
    // The lab host is too slow for the SDK's own timeouts.
    command.env("FIRECRACKER_GO_SDK_REQUEST_TIMEOUT_MILLISECONDS", "60000");
    command.env("FIRECRACKER_GO_SDK_INIT_TIMEOUT_SECONDS", "60");
    command
}

/// Signals the program, which waits after the boot, to take its remaining steps, and checks each of
/// them.
fn finish(program: Running, outcome: &str) {
    program.signal(Signal::USR1);
    let ended = program.wait();
    let steps: Vec<_> =
        ended.stderr.lines().filter_map(|line| Some(line.split_once("sdk: ")?.1)).collect();
    assert_eq!(steps[1..4], ["resized", "Paused", "Running"], "{ended:?}");
    assert_eq!(steps.iter().filter(|&&step| step == "resized").count(), 2, "the clone: {ended:?}");
    assert!(ended.status == Some(0) && ended.stderr.contains(outcome), "{ended:?}");
    assert!(ended.stderr.contains("[job:main:INFO] starting job"), "the log FIFO: {ended:?}");
}

#[test]
fn the_sdk_configures_starts_resizes_pauses_saves_resumes_and_stops_a_guest() {
    let body = || {
        let folder = tempfile::tempdir().unwrap();
        let image = guest_image();
        let workload = format!("ebb.workload={HOLDING}");
        let mut program = Running::start(&mut orchestrator(folder.path(), image.path(), &workload));
        program.expect("filled");
        program.expect_log("sdk: started");
        finish(program, "exit status 143");
    };
    if lab::has_kvm() {
        return body();
    }
    lab::inside_with(|lab| lab.root.add_program("/bin/sdk", &program()), body);
}

#[test]
fn lab_linux_under_the_sdk_returns_memory_with_no_balloon_configured() {
    let prepare = |lab: &mut Lab| {
        linux::provide(lab);
        lab.root.add_program("/bin/sdk", &program());
        let mut initramfs = Root::new(Kernel::Cloud, &["virtio_mmio", "virtio_blk", "ext4"], &[]);
        initramfs.add("/switch-to-root-disk", "");
        lab.root.add(linux::INITRAMFS, initramfs.archive());
        lab.root.add("/guest/root.img", linux::root().ext4(32));
    };
    lab::inside_with(prepare, || {
        host::change(
            "load tun; tunctl -t tap0; ip addr add 10.0.0.1/24 dev tap0; ip link set tap0 up",
        );
        let mut command = orchestrator(Path::new("/tmp"), &Kernel::Cloud.path(), COMMAND_LINE);
        command.args([
            "-initrd",
            linux::INITRAMFS,
            "-root",
            "/guest/root.img",
            "-tap",
            "tap0",
            "-graceful",
        ]);
        let mut guest = Shell::attach(Running::start(&mut command));
        let pid = number_after(&guest.vmm.expect_log("sdk: started"), "process");
        let resident =
            || procfs::process::Process::new(pid).unwrap().statm().unwrap().resident * 4096;

        assert!(guest.run("grep ' / ' /proc/mounts").contains("/dev/vda"));
        guest.run("ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up; ping -c 1 10.0.0.1");
        guest.run("dd if=/dev/zero of=/tmp/fill bs=1M count=512");
        let full = resident();
        guest.run("rm /tmp/fill; echo 0 >/proc/sys/kernel/ctrl-alt-del");
        let left = eventually("85% to return", resident, |&now| now <= full - 512 * MIB / 100 * 85);
        println!("{} MiB became {}", full / MIB, left / MIB);
        finish(guest.vmm, "ended with <nil>");
    });
}
