//! Booting, up to the point at which a template is saved. Nothing here depends on the job.

use alloc::format;
use core::ops::Range;

use rustix::fs::{Mode, OFlags, open, symlink, unlink};
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::system::{RebootCommand, finit_module, reboot};

use crate::failure::{Explain, Outcome};
use crate::mounting::{mount_at, wait_for_device};
use crate::{io, modules, procfs};

/// Loads the initramfs's kernel modules, which the host has numbered in dependency order. A failure
/// is only logged, because a missing driver causes an error later if it is needed.
pub fn load_modules() {
    for path in (0..).map(|number| format!("/modules/{number}")) {
        let Ok(file) = open(&path, OFlags::CLOEXEC, Mode::empty()) else { return };
        if let Err(failure) = finit_module(file, c"", 0).cannot(&format!("load {path}")) {
            io::log(&failure.message);
        }
        // The initramfs stays in RAM, so deleting the file frees its memory.
        let _ = unlink(&path);
    }
}

/// Mounts the image and the kernel's own file systems in the initramfs, and adds what programs
/// expect of any Linux system, and of a container.
pub fn mount_all() -> Outcome<()> {
    mount_at("devtmpfs", "/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    wait_for_device("/dev/vda", "virtio_blk")?;
    wait_for_device("/dev/pmem0", "virtio_pmem and nd_pmem")?;
    mount_at("/dev/pmem0", "/image", "erofs", MountFlags::RDONLY, c"dax=always")?;
    modules::bind_modprobe().cannot("provide modprobe")?;
    let no_programs = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    for (kind, target, flags, options) in [
        ("proc", "/proc", no_programs, c""),
        ("sysfs", "/sys", no_programs, c""),
        (
            "devpts",
            "/dev/pts",
            MountFlags::NOSUID | MountFlags::NOEXEC,
            c"gid=5,mode=620,ptmxmode=666",
        ),
        ("tmpfs", "/dev/shm", MountFlags::NOSUID | MountFlags::NODEV, c""),
    ] {
        mount_at(kind, target, kind, flags, options)?;
    }
    procfs::hold().cannot("open /proc")?;
    // Few jobs need the rest, so a kernel or an image that does not allow it is no error.
    let _ = mount_at("cgroup2", "/sys/fs/cgroup", "cgroup2", no_programs, c"");
    let _ = mount_at("mqueue", "/dev/mqueue", "mqueue", no_programs, c"");
    let _ = symlink("/proc/kcore", "/dev/core");
    // Any user may bind any port, and send pings, as under Docker.
    let _ = io::write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", b"0");
    let _ = io::write_file("/proc/sys/net/ipv4/ping_group_range", b"0 2147483647");
    for (name, number) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        let _ = symlink(format!("/proc/self/fd{number}"), format!("/dev/{name}"));
    }
    // These are the limits that a container inherits from Docker's service.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 20), maximum: Some(1 << 20) });
    let _ = setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None });
    // Ctrl-Alt-Del then signals the init, and does not reset the machine.
    let _ = reboot(RebootCommand::CadOff);
    // This exempts the init from the OOM killer. Sessions inherit the score, so they survive to
    // report on a command that runs out of memory.
    let _ = io::write_file("/proc/self/oom_score_adj", b"-1000");
    Ok(())
}

/// The guest physical addresses of the kernel's text, which the kernel has chosen at random.
pub fn kernel_text() -> Range<u64> {
    let parse = |line: &str| {
        let (first, last) = line.trim_start().strip_suffix(" : Kernel code")?.split_once('-')?;
        Some(u64::from_str_radix(first, 16).ok()?..u64::from_str_radix(last, 16).ok()? + 1)
    };
    procfs::text("iomem").lines().find_map(parse).unwrap_or_default()
}
