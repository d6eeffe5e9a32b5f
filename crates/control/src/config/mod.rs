//! A VM's configuration, and how flags, a config file and API requests build it up.

mod builder;
pub(crate) mod cpu_template;
pub mod describe;
pub(crate) mod file;
pub(crate) mod rate_limit;
pub(crate) mod text;

use ebb_api::{Name, Pod};
use ebb_machine::MachineConfig;
use ebb_units::Size;

pub use self::builder::ConfigBuilder;
pub use self::text::read_text;

/// Everything that describes a VM, checked and with its defaults filled in.
#[derive(Clone)]
pub struct Config {
    /// The VM's name, which is also the name of its socket and its `vm` label in metrics.
    pub name: Name,
    /// The `--id` of a VM of `ebb firecracker`.
    pub firecracker_id: Option<String>,
    /// Firecracker's `track_dirty_pages`. It has no effect, and is kept only for the API's replies.
    pub tracks_dirty_pages: bool,
    /// The virtual hardware and the boot source.
    pub machine: MachineConfig,
    /// The protocol version of ebb's init, if the guest runs that. The guest's first pmem image is
    /// then its root, and its first disk is its scratch disk.
    pub init: Option<ebb_init::Version>,
    /// How the guest has come to run.
    pub origin: Origin,
    /// The indexes of the writable disks that are thrown away when the guest ends.
    pub ephemeral_disks: Vec<usize>,
    /// What the guest may reach and which ports are published, if it has the user-mode network.
    pub user_network: ebb_network::Settings,
    /// The initial balloon target.
    pub balloon_target: Size,
    /// Seconds between requests for statistics, or `None` to request them only on demand.
    pub statistics_interval: Option<u16>,
    /// The least host memory that the policy leaves the guest.
    pub min_memory: Size,
    /// The guest's share of a tight budget, relative to other guests'.
    pub weight: u32,
    /// Why an ordinary user's guest could not be given a cgroup of its own.
    pub cgroup_obstacle: Option<String>,
    /// The pod that the guest runs. Such a guest makes its own taps, and can be given further images
    /// and volumes while it runs.
    pub pod: Option<Pod>,
}

/// How a guest has come to run.
#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// It has booted.
    Boot,
    /// It is a clone of a snapshot, and goes on with what that guest was doing.
    Snapshot,
    /// It is a clone of a template, which had this many devices.
    Template(usize),
}

impl Config {
    /// The index of the scratch disk of a guest that runs ebb's init, which mounts `/dev/vda`.
    pub(crate) const SCRATCH_DISK: usize = 0;

    /// Whether the guest runs ebb's init.
    pub fn has_init(&self) -> bool {
        self.init.is_some()
    }

    /// Whether the guest can write to a volume, or to a disk that is kept after the guest ends.
    pub fn has_persistent_storage(&self) -> bool {
        let mut disks = self.machine.disks.iter().enumerate();
        disks.any(|(index, disk)| !disk.is_read_only && !self.ephemeral_disks.contains(&index))
            || self.machine.volumes.iter().any(|volume| !volume.is_read_only)
    }
}

/// Settings that are each well formed, but are out of range or cannot work together.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct InvalidConfig(pub(crate) String);
