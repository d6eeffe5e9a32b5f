//! Snapshots: a state file and a memory file. `docs/snapshots.md` describes both.
//!
//! Firecracker's routes name the two `files`, which the VMM writes itself. `ebb snapshot` takes a `stream` from
//! the VMM and writes a [`folder`], so that a guest of `ebb run` need not be allowed to create files.

pub(crate) mod files;
pub mod folder;
mod format;
mod read;
pub(crate) mod stream;
mod write;

use std::io;
use std::path::Path;

use anyhow::{bail, ensure};
use ebb_files::Contents;
use ebb_machine::{MachineConfig, MachineState};
use ebb_memory::Backing;
use ebb_units::Size;
use serde::{Deserialize, Serialize};

pub use self::format::FORMAT_VERSION;
pub(crate) use self::read::{Check, open_image};
use crate::{Config, Vm};

/// The contents of a state file.
#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    /// A random number, which the memory file repeats.
    id: [u8; 16],
    /// The machine's configuration.
    pub config: MachineConfig,
    balloon_target_bytes: u64,
    statistics_interval_s: Option<u16>,
    min_memory_bytes: u64,
    weight: u32,
    /// Whether `ebb snapshot` wrote it. The paths of its writable disks are then relative to its folder.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    is_in_folder: bool,
    /// See [`Config::has_init`]. In a folder, the path of its root image is relative too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_init: bool,
    /// Whoever writes the files adds these. The first release recorded none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    checksums: Option<Checksums>,
    /// The machine's state.
    pub machine: MachineState,
}

#[derive(Clone, Serialize, Deserialize)]
struct Checksums {
    memory: Contents,
    /// Those of the disks, and then those of the pmem images.
    images: Vec<Contents>,
}

impl Snapshot {
    /// Saves a paused VM. `write` gets the parts of the memory file that are not holes.
    fn take(vm: &Vm, mut write: impl FnMut(u64, &[u8]) -> io::Result<()>) -> anyhow::Result<Self> {
        // A clone would not know of it, and its job would end as if nothing had happened.
        if let Some(cause) = vm.machine.disk_health.failure().filter(|_| vm.config.has_init) {
            bail!("its disks may lack what it has written, because {cause}");
        }
        let config = vm.current_config();
        let mut id = [0; 16];
        rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
        let machine = vm.machine.save(&config.machine, &mut write)?;
        write(config.machine.memory.size, &format::trailer(id))?;
        Ok(Self {
            id,
            config: config.machine,
            balloon_target_bytes: config.balloon_target.0,
            statistics_interval_s: config.statistics_interval,
            min_memory_bytes: config.min_memory.0,
            weight: config.weight,
            is_in_folder: false,
            has_init: config.has_init,
            checksums: None,
            machine,
        })
    }

    /// Whether its lists of images agree with its configuration, so that one index serves for all of them.
    fn has_consistent_images(&self) -> bool {
        let MachineConfig { disks, pmem, .. } = &self.config;
        let count = disks.len() + pmem.len();
        self.machine.images.len() == count
            && self.checksums.as_ref().is_none_or(|checksums| checksums.images.len() == count)
            && !(self.has_init && pmem.is_empty())
    }

    /// Refuses a load that would write to the disks in the snapshot's own folder. `path` is that of its state file.
    pub(crate) fn check_disks_are_copies(&self, path: &Path) -> anyhow::Result<()> {
        for disk in self.config.disks.iter().filter(|disk| self.is_in_folder && !disk.is_read_only)
        {
            let found = disk.path.canonicalize().ok();
            ensure!(
                found.is_some() && found != path.with_file_name(&disk.path).canonicalize().ok(),
                "`ebb snapshot` has made it, so its disk {:?} must first be copied to a working directory of the clone's own; or use `ebb run --restore`",
                disk.path
            );
        }
        Ok(())
    }

    /// The configuration of a clone. Its memory is private, whatever the parent's was.
    pub fn clone_config(&self) -> Config {
        let mut machine = self.config.clone();
        machine.memory.fault_around = 0;
        if machine.memory.backing != Backing::Small {
            machine.memory.backing = Backing::Thp;
        }
        Config {
            name: ebb_api::Name::generate(),
            firecracker_id: None,
            tracks_dirty_pages: false,
            has_init: self.has_init,
            ephemeral_disks: Vec::new(),
            balloon_target: Size(self.balloon_target_bytes.min(machine.memory.size)),
            statistics_interval: self.statistics_interval_s.filter(|&seconds| seconds > 0),
            min_memory: Size(self.min_memory_bytes.min(machine.memory.size)),
            weight: self.weight.max(1),
            machine,
        }
    }
}
