//! Finding a cgroup, reading its files, and reclaiming from it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{Access, AtFlags, CWD, accessat};

use crate::parse;

/// Where cgroup v2 is mounted.
pub const ROOT: &str = "/sys/fs/cgroup";

/// Where systemd runs the short-lived helpers of a delegated unit, such as the one that stops it.
const SYSTEMD_HELPERS: &str = ".control";

/// Whether reclaim may write to swap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swapping {
    /// Swap according to the host's `vm.swappiness`.
    Allowed,
    /// Swap even if the host's swappiness is 0. This needs Linux 6.11.
    Forced,
    /// Swap in preference to dropping page cache. This needs Linux 6.11.
    Preferred,
    /// Reclaim only page cache and lazily freed pages. This needs Linux 6.11.
    Never,
}

/// There is no cgroup at this path.
#[derive(Debug, thiserror::Error)]
#[error("there is no cgroup {0:?}; make it first, or name another")]
pub struct NotFound(PathBuf);

/// A cgroup. It may be removed at any time, after which reads return `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup(pub(crate) PathBuf);

impl Cgroup {
    /// The cgroup of a process.
    pub fn of(pid: u32) -> Option<Self> {
        Self::named_in(&format!("/proc/{pid}/cgroup"))
    }

    /// The cgroup of this process.
    pub fn current() -> Option<Self> {
        Self::named_in("/proc/self/cgroup")
    }

    /// Resolves a user-supplied path, which either starts with [`ROOT`] or is relative to it.
    pub fn find(path: &Path) -> Result<Self, NotFound> {
        let below = path.strip_prefix(ROOT).or(path.strip_prefix("/")).unwrap_or(path);
        let path = Path::new(ROOT).join(below);
        let found = path.canonicalize().ok().filter(|path| path.starts_with(ROOT) && path.is_dir());
        found.map(Self).ok_or(NotFound(path))
    }

    fn named_in(file: &str) -> Option<Self> {
        Some(Self(Path::new(ROOT).join(parse::membership(&fs::read_to_string(file).ok()?)?)))
    }

    /// The cgroup's path in the file system.
    pub fn path(&self) -> &Path {
        &self.0
    }

    /// This cgroup and its ancestors, from the innermost to the root.
    pub fn ancestors(&self) -> impl Iterator<Item = Self> {
        self.0.ancestors().take_while(|level| level.starts_with(ROOT)).map(|path| Self(path.into()))
    }

    /// Reads one of the cgroup's files.
    pub fn read(&self, file: &str) -> Option<String> {
        // These files report a size of 0, so without a preallocated buffer a read takes many system
        // calls.
        let mut text = String::with_capacity(4096);
        File::open(self.0.join(file)).ok()?.take(1 << 20).read_to_string(&mut text).ok()?;
        Some(text)
    }

    /// The bytes in a file such as `memory.current`.
    pub fn amount(&self, file: &str) -> Option<u64> {
        parse::amount(&self.read(file)?)
    }

    /// The cgroup's page cache that the kernel can drop without writing anything.
    pub fn clean_cache(&self) -> u64 {
        let stat = self.read("memory.stat").unwrap_or_default();
        let amount = |key| parse::keyed(&stat, key).unwrap_or(0);
        // Both figures overstate the cache, so the lower one is used: the file LRU lists also hold
        // lazily freed pages, and `file` includes locked pages.
        let on_lists = amount("active_file") + amount("inactive_file");
        let cache = amount("file").saturating_sub(amount("shmem")).min(on_lists);
        cache.saturating_sub(amount("file_dirty") + amount("file_writeback"))
    }

    pub(crate) fn write(&self, file: &str, text: &str) -> io::Result<()> {
        File::options().write(true).open(self.0.join(file))?.write_all(text.as_bytes())
    }

    /// Whether this process may write one of the cgroup's files.
    pub fn may_write(&self, file: &str) -> bool {
        accessat(CWD, self.0.join(file), Access::WRITE_OK, AtFlags::EACCESS).is_ok()
    }

    /// Whether the memory controller is enabled for this cgroup. Always `false` for the root.
    pub fn counts_memory(&self) -> bool {
        self.0.join("memory.current").exists()
    }

    /// The lower of the cgroup's own `memory.max` and `memory.high`, if either is set.
    pub fn limit(&self) -> Option<u64> {
        let limits = ["memory.max", "memory.high"].into_iter().filter_map(|file| self.amount(file));
        limits.min().filter(|&limit| limit < u64::MAX)
    }

    /// Whether `pid` is the only process here, so that the memory counters and reclaim apply to it
    /// alone.
    pub fn holds_only(&self, pid: u32) -> bool {
        let Some(members) = self.read("cgroup.procs") else { return false };
        let pid = pid.to_string();
        // On some kernels, KVM's per-VM kernel thread appears in the cgroup as a separate process.
        // It has no memory. `cmdline` would show that too, but a process can make a read of that hang.
        let is_kernel_thread = |other: &str| {
            fs::read(format!("/proc/{other}/statm")).is_ok_and(|pages| pages.starts_with(b"0 "))
        };
        // Children would count towards the cgroup's memory. Only systemd's own is allowed.
        let has_no_children = || {
            let stat = self.read("cgroup.stat").unwrap_or_default();
            let allowed = u64::from(self.0.join(SYSTEMD_HELPERS).exists());
            parse::keyed(&stat, "nr_descendants") == Some(allowed)
        };
        self.counts_memory()
            && members.lines().any(|member| member == pid)
            && members.lines().all(|member| member == pid || is_kernel_thread(member))
            && has_no_children()
    }

    /// Finds the cgroup that counts the memory of `pid` and of no other guest, given that the
    /// process is in this cgroup.
    pub fn owned_by(self, pid: u32) -> Option<Self> {
        // libvirt puts a guest's threads, and its helper processes, in threaded children of a
        // cgroup for the guest.
        let is_libvirts = self.0.ends_with("emulator")
            && self.read("cgroup.type").is_some_and(|kind| kind.trim() == "threaded");
        let own = if is_libvirts {
            self.ancestors().nth(1).filter(Self::counts_memory)?
        } else {
            self.holds_only(pid).then_some(self)?
        };
        // Under systemd, libvirt's cgroup for the guest is the only child of a scope. The scope is
        // used, because its `memory.low` caps that of the child.
        let is_scope = |parent: &Self| {
            own.0.ends_with("libvirt") && parent.0.extension().is_some_and(|end| end == "scope")
        };
        let scope = own.ancestors().nth(1).filter(is_scope);
        Some(scope.unwrap_or(own))
    }

    /// Writes a number of bytes to a file such as `memory.low`. `u64::MAX` is written as `max`.
    pub fn set_amount(&self, file: &str, bytes: u64) -> io::Result<()> {
        self.write(file, &if bytes == u64::MAX { "max".into() } else { bytes.to_string() })
    }

    /// Writes to `memory.reclaim` once, which sets no lasting limit. Returns whether all of `bytes`
    /// was reclaimed.
    pub fn reclaim(&self, bytes: u64, swapping: Swapping) -> io::Result<bool> {
        let option = match swapping {
            Swapping::Allowed => "",
            // 60 is the kernel's default swappiness.
            Swapping::Forced => " swappiness=60",
            Swapping::Preferred => " swappiness=200",
            Swapping::Never => " swappiness=0",
        };
        match self.write("memory.reclaim", &format!("{bytes}{option}")) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    /// Whether this process may write `memory.reclaim`, and the kernel accepts a `swappiness=`
    /// argument there.
    pub fn takes_swappiness(&self) -> bool {
        self.reclaim(0, Swapping::Never).is_ok()
    }

    /// Whether `memory.swap.max` is 0 for this cgroup or for an ancestor.
    pub fn forbids_swap(&self) -> bool {
        self.ancestors().any(|level| level.amount("memory.swap.max") == Some(0))
    }
}
