//! A container's cgroup in the guest.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;

use ebb_init::pod::bpf::filter_devices;
use ebb_init::pod::{Container, Number, Setting};
use rustix::fd::{AsFd, OwnedFd};
use rustix::fs::{Dir, Mode, OFlags, mkdir, open, rmdir};
use rustix::io::Result;
use rustix::process::{Pid, Signal};

use crate::failure::{Explain, Outcome};
use crate::mounting::wait_until;
use crate::signals::{self, Scope};
use crate::{io, procfs};

const ROOT: &str = "/sys/fs/cgroup";

/// A cgroup, by its path.
pub struct Cgroup(String);

/// Turns on every controller that the kernel has. A missing one shows when its limit is set.
pub fn enable_controllers() {
    let root = Cgroup(ROOT.into());
    let names = root.read("cgroup.controllers");
    let changes: String = names.split_whitespace().map(|name| format!("+{name} ")).collect();
    let _ = root.write("cgroup.subtree_control", &changes);
}

impl Cgroup {
    pub fn of(number: Number) -> Self {
        Self(format!("{ROOT}/container{number}"))
    }

    /// The cgroup that a process is in. A container may have moved it below its own.
    pub fn of_process(pid: Pid) -> Self {
        let text = procfs::text(&format!("{}/cgroup", pid.as_raw_pid()));
        let path = text.lines().find_map(|line| line.strip_prefix("0::"));
        Self(format!("{ROOT}{}", path.unwrap_or_default()))
    }

    /// Makes the cgroup, with the container's limits.
    pub fn create(&self, container: &Container) -> Outcome<()> {
        mkdir(&self.0, Mode::from(0o755)).cannot("make the container's cgroup")?;
        self.configure(&container.limits)?;
        let Some(filter) = &container.device_filter else { return Ok(()) };
        self.open()
            .and_then(|folder| filter_devices(folder.as_fd(), filter))
            .cannot("limit the container's devices, for which the kernel needs CONFIG_CGROUP_BPF")
    }

    pub fn open(&self) -> Result<OwnedFd> {
        open(&self.0, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    }

    pub fn configure(&self, settings: &[Setting]) -> Outcome<()> {
        settings.iter().try_for_each(|(name, value)| {
            self.write(name, value).cannot(&format!("set the container's {name} to {value:?}"))
        })
    }

    pub fn read(&self, name: &str) -> String {
        io::read_text(&format!("{}/{name}", self.0))
    }

    fn write(&self, name: &str, value: &str) -> Result<()> {
        let flags = OFlags::WRONLY | OFlags::CLOEXEC;
        io::write_all(open(format!("{}/{name}", self.0), flags, Mode::empty())?, value.as_bytes())
    }

    fn has_line(&self, name: &str, line: &str) -> bool {
        self.read(name).lines().any(|found| found == line)
    }

    /// Whether the OOM killer has ended one of its processes.
    pub fn has_had_oom_kill(&self) -> bool {
        let events = self.read("memory.events");
        events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
    }

    fn children(&self) -> Vec<Self> {
        let entries = self.open().and_then(Dir::new).into_iter().flatten().flatten();
        let folders = entries.filter(|entry| entry.file_type().is_dir());
        let names = folders.map(|entry| entry.file_name().to_string_lossy().into_owned());
        let names = names.filter(|name| name != "." && name != "..");
        names.map(|name| Self(format!("{}/{name}", self.0))).collect()
    }

    pub fn signal_all(&self, signal: i32) {
        if signal == Signal::KILL.as_raw() && self.write("cgroup.kill", "1").is_ok() {
            return;
        }
        let members = self.read("cgroup.procs");
        for pid in members.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
            signals::send(pid, Scope::Process, signal);
        }
        self.children().iter().for_each(|child| child.signal_all(signal));
    }

    /// Kills its processes, and waits until they have closed their files.
    pub fn kill_all(&self) {
        self.signal_all(Signal::KILL.as_raw());
        wait_until(|| !self.has_line("cgroup.events", "populated 1"));
    }

    pub fn remove(&self) {
        self.children().iter().for_each(Self::remove);
        // This fails only if a process has outlived `kill_all`, in a wait that cannot be interrupted.
        let _ = rmdir(&self.0);
    }
}
