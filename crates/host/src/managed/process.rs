//! Another VMM's process: its figures and its files.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::Context;
use ebb_cgroup::{Cgroup, parse};
use procfs::process::{FDPermissions, FDTarget, Process, Status};
use procfs::{Current, Uptime};
use rustix::fs::{Advice, FileType, Mode, OFlags};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::ram::GuestRam;
use crate::linux::{held, swapped};

pub(super) struct VmmProcess {
    pub pid: u32,
    /// When the process started, in clock ticks since boot.
    pub start_time: u64,
    proc: Process,
    pidfd: AsyncFd<OwnedFd>,
}

/// The kernel's figures for a VMM's process. Amounts are in bytes.
pub(super) struct Figures {
    pub resident: u64,
    pub swapped: u64,
    pub locked: u64,
    pub hugetlb: u64,
    pub uptime_seconds: u64,
    /// The CPU time of its main thread, which serves QMP and runs no vCPU.
    pub main_thread_ms: u64,
    /// All that it has read and written by system calls, which includes its guest's network
    /// traffic.
    pub io: Option<(u64, u64)>,
}

/// A file that a process has open.
struct OpenFile {
    path: PathBuf,
    descriptor: i32,
    is_writable: bool,
}

impl VmmProcess {
    pub fn open(pid: u32) -> anyhow::Result<Self> {
        let open = || {
            let raw = i32::try_from(pid)?;
            let pidfd =
                pidfd_open(Pid::from_raw(raw).context("it is no process")?, PidfdFlags::empty())?;
            let proc = Process::new(raw)?;
            // SAFETY: an `OwnedFd` owns one open descriptor for life, and this one is never
            // replaced.
            let pidfd = unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }
                .map_err(io::Error::from)?;
            anyhow::Ok(Self { pid, start_time: proc.stat()?.starttime, proc, pidfd })
        };
        open().with_context(|| format!("cannot use its process {pid}"))
    }

    /// Waits until the process has ended.
    pub async fn ended(&self) {
        // This fails only when the runtime is shutting down.
        let _ = self.pidfd.readable().await;
    }

    /// The cgroup that the process has to itself, if any.
    pub fn own_cgroup(&self) -> Option<Cgroup> {
        Cgroup::of(self.pid)?.owned_by(self.pid)
    }

    /// Returns `None` if the process has ended.
    pub fn figures(&self) -> Option<Figures> {
        let status: Status = crate::linux::read(&self.proc.open_relative("status").ok()?)?;
        let main = self.proc.task_main_thread().and_then(|thread| thread.stat()).ok()?;
        let cgroup = self.own_cgroup();
        // What a wake has read stays in the swap cache until the guest touches it. The kernel still
        // counts that as swapped, but here it counts as resident.
        let fetched = cgroup
            .as_ref()
            .and_then(|cgroup| parse::keyed(&cgroup.read("memory.stat")?, "swapcached"))
            .unwrap_or(0);
        let ticks = procfs::ticks_per_second();
        let swapped = swapped(&status, cgroup.as_ref())?;
        Some(Figures {
            resident: held(&status)? + fetched.min(swapped),
            swapped: swapped.saturating_sub(fetched),
            locked: status.vmlck?.max(status.vmpin?) << 10,
            hugetlb: status.hugetlbpages.unwrap_or(0) << 10,
            uptime_seconds: Uptime::current()
                .ok()?
                .uptime_duration()
                .as_secs()
                .saturating_sub(self.start_time / ticks),
            main_thread_ms: (main.utime + main.stime) * 1000 / ticks,
            io: self.proc.io().ok().map(|io| (io.rchar, io.wchar)),
        })
    }

    /// The files with a path that the process has open.
    fn files(&self) -> impl Iterator<Item = OpenFile> {
        self.proc.fd().into_iter().flatten().flatten().filter_map(|file| {
            let is_writable = file.mode().contains(FDPermissions::WRITE);
            if let FDTarget::Path(path) = file.target {
                Some(OpenFile { path, descriptor: file.fd, is_writable })
            } else {
                None
            }
        })
    }

    /// Whether a host device is passed through to its guest, which pins all of the guest's RAM.
    pub fn has_passthrough(&self) -> bool {
        self.files().any(|file| file.path.starts_with("/dev/vfio"))
    }

    /// The names of the tap devices that it has open.
    pub fn taps(&self) -> Vec<String> {
        let name = |OpenFile { descriptor, .. }| {
            let info =
                io::read_to_string(self.proc.open_relative(format!("fdinfo/{descriptor}")).ok()?)
                    .ok()?;
            Some(info.lines().find_map(|line| line.strip_prefix("iff:"))?.trim().to_owned())
        };
        self.files().filter(|file| file.path.ends_with("dev/net/tun")).filter_map(name).collect()
    }

    /// The packets that the guest has sent on these taps, which the host counts as received.
    pub fn packets_sent(&self, taps: &[String]) -> u64 {
        if taps.is_empty() {
            return 0;
        }
        let devices = self.proc.dev_status().unwrap_or_default();
        taps.iter().filter_map(|tap| Some(devices.get(tap)?.recv_packets)).sum()
    }

    /// The process's anonymous, shared and hugetlb memory.
    pub fn held(&self) -> Option<u64> {
        held(&crate::linux::read(&self.proc.open_relative("status").ok()?)?)
    }

    pub fn guest_ram(&self) -> anyhow::Result<GuestRam<'_>> {
        GuestRam::find(&self.proc, self.pidfd.as_fd())
    }

    /// Drops the host's clean page cache of the files that the process has open for writing. No
    /// other guest can be using those.
    pub fn drop_disk_cache(&self) {
        let drop_cache = |descriptor| {
            // Opening a device or a FIFO could have effects, so the kind of file is checked first.
            let link = format!("/proc/{}/fd/{descriptor}", self.pid);
            let handle = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            if FileType::from_raw_mode(rustix::fs::fstat(&handle)?.st_mode).is_file() {
                let file = File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))?;
                rustix::fs::fadvise(file, 0, None, Advice::DontNeed)?;
            }
            io::Result::Ok(())
        };
        for file in self.files().filter(|file| file.is_writable) {
            // The file may have been closed since.
            let _ = drop_cache(file.descriptor);
        }
    }
}
