//! `containerd-shim-ebb-v2`: containerd's task API, over the pods of the `jobs` crate.
//! `docs/kubernetes.md` is the user's view.
//!
//! One shim serves one pod, or one task that belongs to none.
//!
//! - `program` has what containerd runs: `start`, `delete`, and the server that `start` leaves.
//! - `service` answers containerd's requests from the `tasks`: a `pod`, its `container`s and their `process`es.
//! - `oci` and `plan` translate a container's configuration for the guest, and refuse what it cannot honour.
//! - `install` puts the shim on a node.

mod backlog;
mod container;
mod events;
mod install;
mod oci;
mod plan;
mod pod;
mod pod_volumes;
mod process;
mod program;
mod refusal;
mod rootfs;
mod service;
mod settings;
mod sizing;
mod statistics;
mod stdio;
mod tasks;

pub use self::install::{Installation, install};
pub use self::program::{Action, Invocation, print_features, run};

/// The name by which containerd's users ask for the shim.
const RUNTIME_TYPE: &str = "io.containerd.ebb.v2";
/// The file name under which containerd then looks for it.
pub const PROGRAM_NAME: &str = "containerd-shim-ebb-v2";
