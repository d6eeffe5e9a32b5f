//! The QEMU that emulates a lab host, and the host's clock.

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::Once;
use std::thread;
use std::time::Duration;

use rustix::io::{FdFlags, fcntl_setfd};

use super::{COMMAND_LINE, Lab, METRICS_ADDRESS, Shell, packaged};
use crate::environment::checkout;
use crate::process::Running;

/// Further kernel parameters of a lab host. The disk's memory slot lies above 4 GiB, so without
/// `swiotlb=noforce` Linux would set 64 MiB aside for bounce buffers. Without `tsc=nowatchdog`, the
/// clocksource watchdog can take a stall of the emulator for an unstable TSC, after which KVM lets
/// the TSCs of idle vCPUs fall behind.
const HOST_ARGUMENTS: &str = "hugepagesz=2M swiotlb=noforce tsc=nowatchdog root=/dev/pmem0";

/// How time passes in a lab host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// This machine's time. Each emulated CPU has a thread, so several run in parallel.
    Real {
        /// The number of CPUs.
        cpus: u8,
    },
    /// Time is a count of the instructions that the one CPU has run, and idle time is skipped. It
    /// does not depend on how fast or how busy this machine is.
    Counted {
        /// Each instruction takes 2 to this power in nanoseconds.
        shift: u8,
    },
}

impl Clock {
    /// A CPU of 1,000 million instructions a second.
    pub const BENCHMARK: Self = Self::Counted { shift: 0 };

    /// A CPU of 125 million instructions a second. Emulation is faster than that, so a wait is
    /// short even while a guest keeps the CPU busy.
    pub const TEST: Self = Self::Counted { shift: 3 };
}

/// Waits until fewer lab hosts are running from this checkout than this machine has cores. The slot
/// is taken for as long as the file is open.
fn take_slot() -> File {
    let slots = thread::available_parallelism().unwrap().get();
    let notice = Once::new();
    loop {
        for slot in 0..slots {
            let file = File::create(checkout().join(format!("target/lab/slot-{slot}"))).unwrap();
            if file.try_lock().is_ok() {
                return file;
            }
        }
        notice.call_once(|| eprintln!("Waiting for one of {slots} other lab hosts to end"));
        thread::sleep(Duration::from_millis(100));
    }
}

/// Boots a lab host, whose root file system is on `disk` if there is one.
pub(super) fn boot(lab: &Lab, disk: Option<&Path>) -> Shell {
    let initramfs = lab.root.to_file();
    let mut qemu = Command::new(packaged("qemu", "qemu-system-x86_64"));
    qemu.args(["-L", "/usr/share/qemu", "-L", "/usr/share/seabios"])
        .args([
            "-accel",
            "tcg",
            "-cpu",
            &format!("{},+svm,+npt", lab.cpu),
            "-nodefaults",
            "-no-reboot",
        ])
        .args(["-display", "none", "-serial", "stdio", "-M", "pc,nvdimm=on"])
        .args(["-m", &format!("{}M,slots=1,maxmem=64G", lab.memory_mib)])
        .args(["-append", &format!("{COMMAND_LINE} {HOST_ARGUMENTS}")])
        .arg("-kernel")
        .arg(packaged(lab.root.kernel().package(), "vmlinux"))
        .arg("-initrd")
        .arg(initramfs.path());
    match lab.clock {
        Clock::Real { cpus } => qemu.args(["-smp", &cpus.to_string()]),
        Clock::Counted { shift } => qemu.args(["-icount", &format!("shift={shift},sleep=off")]),
    };
    // The disk is an NVDIMM, which the CPU reads itself. With any other kind of disk the CPU would
    // sleep during I/O, and a counted clock would then jump ahead.
    if let Some(disk) = disk {
        let path = disk.display();
        let size = disk.metadata().unwrap().len();
        let backend = format!("memory-backend-file,id=disk,share=on,mem-path={path},size={size}");
        qemu.args(["-object", &backend, "-device", "nvdimm,memdev=disk"]);
    }
    // With `restrict`, the forwarded port is the only way into the lab host, and the host can
    // connect to nothing outside.
    if let Some(port) = lab.metrics_port {
        let forward =
            format!("user,id=net,restrict=on,hostfwd=tcp:127.0.0.1:{port}-{METRICS_ADDRESS}");
        qemu.args(["-netdev", &forward, "-device", "virtio-net-pci,netdev=net,romfile="]);
    }
    // QEMU inherits the slot, and so holds it for as long as it lives.
    let slot = take_slot();
    // SAFETY: this makes one system call, which is safe between fork and exec.
    unsafe { qemu.pre_exec(move || Ok(fcntl_setfd(&slot, FdFlags::empty())?)) };
    Shell::attach(Running::start(&mut qemu))
}
