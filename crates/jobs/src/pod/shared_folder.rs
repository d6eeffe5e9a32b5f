//! The folder in which a confined VMM finds its pod's volumes and images.
//!
//! Landlock grants the VMM this folder as it starts, and with it whatever is mounted there later.
//! The folder is the root of a mount namespace that has nothing else. So these mounts never show on
//! the host, and go with the processes that hold the namespace, however those end.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, fstat, mkdirat, mknodat, unlinkat};
use rustix::mount::{
    MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags, mount,
    mount_change, move_mount, open_tree, unmount,
};
use rustix::process::{chdir, pivot_root};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

/// How a guest gets a folder or a file of the host.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Access {
    /// Whether the host refuses changes, also to what is mounted inside.
    pub is_read_only: bool,
    /// Whether it has what is mounted inside.
    pub is_recursive: bool,
    /// Whether it also gets what the host mounts there later.
    pub follows_mounts: bool,
}

/// Runs `work` on a thread with a working directory and a root of its own, which may therefore
/// change its namespaces.
pub fn on_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            // SAFETY: the thread goes on sharing the process's descriptors.
            unsafe { unshare_unsafe(UnshareFlags::FS) }?;
            work()
        })?;
        thread.join().expect("a panic ends the process")
    })
}

/// Returns a bind mount of `path` that is attached nowhere.
pub fn clone_mount(path: &Path, access: Access) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    flags.set(OpenTreeFlags::AT_RECURSIVE, access.is_recursive);
    let tree = open_tree(CWD, path, flags)?;
    let read_only = if access.is_read_only { libc::MOUNT_ATTR_RDONLY } else { 0 };
    let attributes = libc::mount_attr {
        attr_set: libc::MOUNT_ATTR_NODEV | read_only,
        attr_clr: 0,
        propagation: if access.follows_mounts { libc::MS_SLAVE } else { libc::MS_PRIVATE },
        userns_fd: 0,
    };
    let all = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    let size = size_of_val(&attributes);
    // SAFETY: the call reads the empty path, and that many bytes of the attributes.
    let outcome = unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            all,
            &attributes,
            size,
        )
    };
    if outcome == 0 { Ok(tree) } else { Err(io::Error::last_os_error()) }
}

pub struct SharedFolder {
    root: File,
    namespace: File,
}

impl SharedFolder {
    pub fn new() -> io::Result<Self> {
        on_own_thread(|| {
            // SAFETY: the thread goes on sharing the process's descriptors.
            unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
            let namespace = File::open("/proc/thread-self/ns/mnt")?;
            mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            // Any folder will do as the place from which the new root is entered.
            mount("ebb", "/proc", "tmpfs", MountFlags::empty(), c"size=4k,nr_inodes=4k,mode=700")?;
            chdir("/proc")?;
            pivot_root(".", ".")?;
            unmount(".", UnmountFlags::DETACH)?;
            Ok(Self { root: File::open("/")?, namespace })
        })
    }

    /// The paths by which another process of root's opens the folder, and its namespace.
    pub fn paths(&self) -> [PathBuf; 2] {
        let pid = std::process::id();
        [&self.root, &self.namespace]
            .map(|file| format!("/proc/{pid}/fd/{}", file.as_raw_fd()).into())
    }

    fn inside(&self, work: impl FnOnce() -> rustix::io::Result<()> + Send) -> io::Result<()> {
        on_own_thread(|| {
            move_into_link_name_space(self.namespace.as_fd(), Some(LinkNameSpaceType::Mount))?;
            Ok(work()?)
        })
    }

    /// Makes a mount from [`clone_mount`] the entry with this index.
    pub fn attach(&self, index: usize, tree: &OwnedFd) -> io::Result<()> {
        let name = index.to_string();
        match FileType::from_raw_mode(fstat(tree)?.st_mode).is_dir() {
            true => mkdirat(&self.root, &name, Mode::empty()),
            false => mknodat(&self.root, &name, FileType::RegularFile, Mode::empty(), 0),
        }?;
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH;
        self.inside(|| move_mount(tree, "", &self.root, &name, flags))
    }

    pub fn detach(&self, index: usize) -> io::Result<()> {
        let name = index.to_string();
        self.inside(|| unmount(&name, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW))?;
        let remove = |flags| unlinkat(&self.root, &name, flags);
        Ok(remove(AtFlags::REMOVEDIR).or_else(|_| remove(AtFlags::empty()))?)
    }
}
