//! Booting from the initramfs into the guest's root file system. That is an overlay, with the image
//! on pmem as its lower layer and the scratch disk as its upper layer.

use alloc::format;

use rustix::fd::OwnedFd;
use rustix::fs::{Gid, Mode, OFlags, Uid, chmod, chown, mkdir, open, stat, symlink, unlink};
use rustix::io::Result;
use rustix::mount::{MountFlags, mount_move};
use rustix::process::{Resource, Rlimit, chdir, chroot, setrlimit};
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

/// Mounts the root file system and switches to it. Returns a descriptor for the root of the scratch
/// disk, which no path reaches after the switch.
pub fn mount_root() -> Outcome<OwnedFd> {
    let plain = MountFlags::empty();
    mount_at("devtmpfs", "/dev", "devtmpfs", plain, c"")?;
    wait_for_device("/dev/vda", "virtio_blk")?;
    // With `discard`, the host gets back the disk space and the page cache of deleted files.
    mount_at("/dev/vda", "/scratch", "ext4", plain, c"discard,no_prefetch_block_bitmaps")?;
    wait_for_device("/dev/pmem0", "virtio_pmem and nd_pmem")?;
    mount_at("/dev/pmem0", "/image", "erofs", MountFlags::RDONLY, c"dax=always")?;
    create_upper_layer().cannot("write to the scratch disk")?;
    let scratch = open("/scratch", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
    let scratch = scratch.cannot("open the scratch disk")?;
    // Without `xino`, a file has the device number of its layer, and `du -x` skips it.
    let layers =
        c"lowerdir=/image,upperdir=/scratch/upper,workdir=/scratch/work,redirect_dir=on,index=on,xino=on";
    mount_at("overlay", "/overlay", "overlay", plain, layers)?;
    mount_at("devtmpfs", "/overlay/dev", "devtmpfs", MountFlags::NOSUID, c"")?;
    modules::bind_modprobe("/overlay").cannot("provide modprobe")?;
    let switch = chdir("/overlay").and_then(|()| mount_move(".", "/")).and_then(|()| chroot("."));
    switch.and_then(|()| chdir("/")).cannot("switch to the image")?;
    set_up_root().map(|()| scratch)
}

/// Creates the overlay's upper and work folders. The overlay's root takes its owner and mode from
/// the upper folder, so those are copied from the image's root. As in a container, every user may
/// enter it, since many images are made from a private temporary folder.
fn create_upper_layer() -> Result<()> {
    let root = stat("/image")?;
    mkdir("/scratch/work", Mode::RWXU)?;
    mkdir("/scratch/upper", Mode::RWXU)?;
    chown("/scratch/upper", Some(Uid::from_raw(root.st_uid)), Some(Gid::from_raw(root.st_gid)))?;
    chmod("/scratch/upper", Mode::from_raw_mode(root.st_mode | 0o555))
}

/// Adds what programs expect of any Linux system, and of a container.
fn set_up_root() -> Outcome<()> {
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
    let _ = mkdir("/etc", Mode::from(0o755));
    let _ = symlink("/proc/mounts", "/etc/mtab");
    // Any user may bind any port, and send pings, as under Docker.
    let _ = io::write_file("/proc/sys/net/ipv4/ip_unprivileged_port_start", b"0");
    let _ = io::write_file("/proc/sys/net/ipv4/ping_group_range", b"0 2147483647");
    for (name, number) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        let _ = symlink(format!("/proc/self/fd{number}"), format!("/dev/{name}"));
    }
    let _ = mkdir("/tmp", Mode::RWXU).and_then(|()| chmod("/tmp", Mode::from(0o1777)));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(512 << 10) });
    // Ctrl-Alt-Del then signals the init, and does not reset the machine.
    let _ = reboot(RebootCommand::CadOff);
    // This exempts the init from the OOM killer. Sessions inherit the score, so they survive to
    // report on a command that runs out of memory.
    let _ = io::write_file("/proc/self/oom_score_adj", b"-1000");
    Ok(())
}
