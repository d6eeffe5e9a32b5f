//! The messages for the guest of a pod, which runs any number of containers.
//!
//! Such a guest cannot be saved, so these messages need not stay readable to another release. The
//! host has translated each container's OCI configuration into the kernel's own terms.

pub mod bpf;
pub mod netlink;
pub mod network;

use alloc::boxed::Box;
use alloc::string::String;
use alloc::vec::Vec;

use serde::{Deserialize, Serialize};

use crate::{CHUNK_BYTES, WindowSize};

/// The output that a process sends before it waits for an [`Input::Consumed`](crate::Input::Consumed).
/// The host can buffer this much, so an exit status never waits behind output that nobody reads.
pub const OUTPUT_WINDOW: usize = 4 * CHUNK_BYTES;
/// The most output that can be unacknowledged, with what a process leaves in its pipes as it exits.
pub const MAX_UNACKNOWLEDGED: usize =
    OUTPUT_WINDOW + 2 * (crate::MAX_DRAIN_BYTES + 2 * CHUNK_BYTES);

/// The number of a container within its pod. It is never reused.
pub type Number = u32;

/// A file of a cgroup or of `/proc/sys`, and the text to write to it.
pub type Setting = (String, String);

/// The contents of a [`Request::Pod`](crate::Request::Pod).
#[derive(Serialize, Deserialize)]
pub enum PodRequest {
    /// Creates a container and starts its process. The connection goes on as for a
    /// [`Request::Run`](crate::Request::Run).
    Start(Number, Box<Container>),
    /// Starts a further process in a container, and goes on in the same way.
    Exec(Number, Box<Process>),
    /// Sends a signal to every process of a container.
    SignalAll(Number, i32),
    /// Writes to the files of a container's cgroup.
    Configure(Number, Vec<Setting>),
    /// Reads these files of a container's cgroup. [`Reply::Files`](crate::Reply::Files) follows the answer.
    Read(Number, Vec<String>),
    /// Deletes what a container that has ended has left.
    Remove(Number),
    /// Probes a device slot, and mounts the image that is there.
    MountImage {
        /// The place of the device in the order of their addresses.
        slot: u8,
        /// The number that the image's pmem device gets.
        image: u8,
    },
    /// Connects to this TCP port of the guest's loopback. After the answer, the connection carries
    /// that stream's bytes as they are.
    Connect(u16),
}

/// What a container is made of.
#[derive(Clone, Serialize, Deserialize)]
pub struct Container {
    /// Its root file system.
    pub root: Root,
    /// Whether that is read-only.
    pub is_root_read_only: bool,
    /// The `MS_*` flags for the propagation of the root, or 0.
    pub root_propagation: u32,
    /// What is mounted on the root, in this order.
    pub mounts: Vec<Mount>,
    /// The device nodes to create.
    pub devices: Vec<Device>,
    /// An eBPF program that decides which devices it may use. Without one it may use any.
    pub device_filter: Option<Vec<bpf::Instruction>>,
    /// Paths that are hidden.
    pub masked_paths: Vec<String>,
    /// Paths that are made read-only.
    pub read_only_paths: Vec<String>,
    /// The `CLONE_NEW*` flags of the namespaces that are its own.
    pub new_namespaces: u32,
    /// The flag of each namespace that it shares, with the container that has it.
    pub shared_namespaces: Vec<(u32, Number)>,
    /// The name to set in its UTS namespace, unless this is empty.
    pub hostname: String,
    /// Files below `/proc/sys`.
    pub sysctls: Vec<Setting>,
    /// Files of its cgroup.
    pub limits: Vec<Setting>,
    /// Its first process.
    pub process: Process,
}

/// Where a container's root file system is.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Root {
    /// In the image with this number. Changes go to the scratch disk.
    Image(u8),
    /// In the volume with this index.
    Volume(usize),
}

/// One mount of a container.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    /// What is mounted.
    pub source: Source,
    /// The mount point.
    pub target: String,
    /// Its `MS_*` flags.
    pub flags: u32,
    /// The `MS_*` flags for its propagation, or 0.
    pub propagation: u32,
}

/// What a [`Mount`] shows.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Source {
    /// A file system of the guest's kernel.
    New {
        /// Its type.
        kind: String,
        /// Its options, apart from the flags.
        options: String,
    },
    /// The volume with this index.
    Volume(usize),
    /// A tmpfs that the pod's containers have in common.
    SharedMemory(SharedMemory),
}

/// A place in a tmpfs that lasts as long as its pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SharedMemory {
    /// Tells the tmpfs from the pod's others.
    pub id: u64,
    /// Its mount options, for the first container that has it.
    pub options: String,
    /// The names that lead from its root to what is mounted. Any that is missing is made, as a folder.
    pub sub_path: Vec<String>,
}

/// A device node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Device {
    /// Its path in the container.
    pub path: String,
    /// Its major and minor number.
    pub number: (u32, u32),
    /// Its file type and permissions, as `st_mode` has them.
    pub mode: u32,
    /// Its user and group.
    pub owner: (u32, u32),
}

/// A process of a container.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Process {
    /// The program and its arguments.
    pub arguments: Vec<String>,
    /// `NAME=VALUE` pairs.
    pub environment: Vec<String>,
    /// The working directory.
    pub directory: String,
    /// If set, its streams are a pseudo-terminal of this size.
    pub terminal: Option<WindowSize>,
    /// Its user.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its supplementary groups.
    pub groups: Vec<u32>,
    /// Its umask.
    pub umask: u32,
    /// Its capabilities.
    pub capabilities: Capabilities,
    /// Whether it is kept from gaining privileges through `execve`.
    pub has_no_new_privileges: bool,
    /// The number of each resource that is limited, with its soft and its hard limit.
    pub rlimits: Vec<(i32, u64, u64)>,
    /// Its `oom_score_adj`.
    pub oom_score: i32,
    /// Its seccomp filter.
    pub seccomp: Option<Seccomp>,
    /// Its AppArmor profile.
    pub apparmor: Option<AppArmor>,
}

/// An AppArmor profile.
#[derive(Clone, Serialize, Deserialize)]
pub struct AppArmor {
    /// Its name.
    pub name: String,
    /// The compiled policy that has it.
    #[serde(with = "serde_bytes")]
    pub policy: Vec<u8>,
}

/// The sets of a process's capabilities, with one bit for each.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[expect(missing_docs, reason = "the names are those of capabilities(7)")]
pub struct Capabilities {
    pub bounding: u64,
    pub effective: u64,
    pub permitted: u64,
    pub inheritable: u64,
    pub ambient: u64,
}

/// A seccomp filter.
#[derive(Clone, Serialize, Deserialize)]
pub struct Seccomp {
    /// The bytes of each `sock_filter`.
    pub program: Vec<[u8; 8]>,
    /// The `SECCOMP_FILTER_FLAG_*` flags.
    pub flags: u32,
}
